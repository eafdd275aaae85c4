"""Cases for any decode kernel, with attention worked out row by row in float64."""

from dataclasses import dataclass, replace

import torch

from headway.models.attention import AttentionSpec
from headway.models.kernels.paged import PagedBatch


@dataclass(frozen=True)
class PagedCase:
    heads: int = 4
    key_heads: int = 2
    width: int = 16
    value_width: int | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    boost: float = 0  # added to queries and keys. 12 makes scores of several hundred that differ by a few

    def __str__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(PagedCase, name)]
        return ",".join(changed) or "plain"

    def check(self, kernel, device, dtype):
        """Rows end on both sides of page boundaries, share a first page, and have NaN past their ends."""
        torch.manual_seed(0)
        page = 64 if device == "cuda" else 16
        lengths = [1, page, page + 1, 2 * page - 1, 5 * page + 7, 3]
        pages = iter(torch.randperm(12).tolist())
        common = next(pages)
        tables = [[common] * (n > page) + [next(pages) for _ in range(-(-n // page) - (n > page))] for n in lengths]
        widths = self.width, self.value_width or self.width
        cache = [torch.full((12, self.key_heads, page, width), torch.nan).to(dtype) for width in widths]
        new = [torch.empty(len(lengths), self.key_heads, width, dtype=dtype) for width in widths]
        for buffer, newest, boost in zip(cache, new, (self.boost, 0), strict=True):
            for row, (table, length) in enumerate(zip(tables, lengths, strict=True)):
                for position in range(length - 1):
                    buffer[table[position // page], :, position % page] = torch.randn(newest.shape[1:]) + boost
                newest[row] = torch.randn(newest.shape[1:]) + boost
        query = (torch.randn(len(lengths), self.heads, self.width) + self.boost).to(dtype)
        query[-1, -1, 0] = torch.nan
        sinks = 3 * torch.randn(self.heads) if self.sinks else None
        spec = AttentionSpec(self.width**-0.5, self.window, self.softcap, sinks)
        expected = [self._row(query[n], tables[n], lengths[n], cache, [x[n] for x in new], spec) for n in range(6)]

        last_pages, offsets = [table[-1] for table in tables], [(length - 1) % page for length in lengths]
        batch = PagedBatch(
            page_table=torch.tensor([table + [0] * (6 - len(table)) for table in tables], dtype=torch.int32).to(device),
            lengths=torch.tensor(lengths).to(device),
            write_pages=torch.tensor(last_pages).to(device),
            write_offsets=torch.tensor(offsets).to(device),
        )
        cache = tuple(buffer.to(device) for buffer in cache)
        spec = replace(spec, sinks=sinks.to(device)) if self.sinks else spec
        output = kernel(query.to(device), tuple(x.to(device) for x in new), cache, batch, spec).cpu()
        tolerance = max(2 * torch.finfo(dtype).eps, 1e-3 if self.boost else 1e-5)
        assert output.dtype == dtype
        torch.testing.assert_close(
            output.double(), torch.stack(expected), rtol=tolerance, atol=tolerance, equal_nan=True
        )
        for buffer, newest in zip(cache, new, strict=True):
            assert torch.equal(buffer.cpu()[last_pages, :, offsets], newest)

    def _row(self, query, table, length, cache, new, spec):
        key, value = (
            torch.cat([buffer[table].transpose(0, 1).flatten(1, 2)[:, : length - 1], newest[:, None]], dim=1)
            [:, -(self.window or length) :].repeat_interleave(self.heads // self.key_heads, 0).double()
            for buffer, newest in zip(cache, new, strict=True)
        )  # fmt: skip
        scores = query.double()[:, None] @ key.mT * spec.scale
        scores = self.softcap * (scores / self.softcap).tanh() if self.softcap else scores
        total = scores.logsumexp(-1, keepdim=True)
        total = total.logaddexp(spec.sinks.double()[:, None, None]) if self.sinks else total
        return ((scores - total).exp() @ value)[:, 0]


PagedCase.ALL = [
    PagedCase(),
    PagedCase(heads=2),
    PagedCase(heads=18, key_heads=1),
    PagedCase(heads=14, width=80),
    PagedCase(width=24, value_width=8),
    PagedCase(window=1),
    PagedCase(window=37),
    PagedCase(window=129),
    PagedCase(softcap=1.5),
    PagedCase(sinks=True, window=37),
    PagedCase(boost=12),
    PagedCase(width=256, boost=3),
]
