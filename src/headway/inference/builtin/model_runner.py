"""The passes of the model that the scheduler's rows need: prefill, and bursts of decoding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headway.inference.builtin.kv_cache import KVCache
from headway.inference.builtin.scheduler import SCRATCH_PAGE, CachedPrompt, Row
from headway.inference.builtin.token_sampler import Burst, TokenSampler
from headway.models.attention import AttentionSpec, KeysValues
from headway.models.devices import upload
from headway.models.kernels.cuda.graphs import GraphRunner
from headway.models.kernels.paged import DecodeKernel, PagedBatch
from headway.models.policy import PolicyModel
from headway.models.prefix_tree import Branch, PrefixTree

_FEWEST_ROWS = 8  # in a CUDA graph. This is the size that the load check tries


@dataclass(frozen=True, slots=True)
class PagedLayout:
    """The layout of one decoding pass: a token for each row."""

    kernel: DecodeKernel
    cache: KVCache
    batch: PagedBatch

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        new = key[:, :, 0], value[:, :, 0]
        return self.kernel(query[:, :, 0], new, self.cache.layers[layer], self.batch, spec)[:, None]


class ModelRunner:
    def __init__(self, policy: PolicyModel, sampler: TokenSampler, cache: KVCache, page_size: int) -> None:
        self._policy, self._sampler, self._cache, self._page_size = policy, sampler, cache, page_size
        self._graphs: GraphRunner[tuple[Tensor, ...]] | None = None
        self._widest_table = 1

    def grow(self, pages: int) -> None:
        """Make the cache this large. It moves, so any graphs are captured anew."""
        self._graphs = GraphRunner(self._policy.device) if self._policy.fast.cuda_graphs else None
        self._cache.grow(pages)

    def prefill(self, rows: list[Row]) -> None:
        """Cache all that these rows hold so far, and draw a token for each."""
        self._prefill_prompts(list({row.prompt: None for row in rows if row.prompt.last is None}))
        if unshared := [row for row in rows if not row.reused and len(row.prompt.pages) > row.shared]:
            last_pages = [row.prompt.pages[-1] for row in unshared]
            self._cache.copy_pages(last_pages, [row.page_table[row.shared] for row in unshared])

        fresh = [row for row in rows if row.sequence.length == len(row.prompt.ids)]
        continued = [row for row in rows if row.sequence.length > len(row.prompt.ids)]
        logits = [self._logits_after_prompts(fresh)] if fresh else []
        logits += [self._prefill_continuations(continued)] if continued else []
        sequences, slots = [row.sequence for row in fresh + continued], [row.slot for row in fresh + continued]
        self._sampler.assign_slots(sequences, slots)
        self._sampler.draw_one(sequences, slots, torch.cat(logits) if len(logits) > 1 else logits[0])

    def decode(self, rows: list[Row], steps: int) -> None:
        """Draw up to so many tokens for each row. The host waits for the device once, at the end."""
        sequences, size = [row.sequence for row in rows], padded_rows(len(rows)) if self._graphs else len(rows)
        burst = self._sampler.begin(sequences, [row.slot for row in rows], rows=size, steps=steps)
        state: tuple[Tensor, ...] = (*self._upload_places(rows, size), *burst)
        steps = min(steps, max(sequence.remaining for sequence in sequences))
        if self._graphs:
            state = self._graphs.repeat(self._step, state, steps, required=size == _FEWEST_ROWS)
        else:
            for _ in range(steps):
                self._step(state)
        self._sampler.collect(sequences, Burst(*state[2:]), steps)

    def _step(self, state: tuple[Tensor, ...]) -> None:
        """Run each row's newest token and draw its next. Nothing here may depend on a value that is on the device."""
        page_table, first_positions, burst = state[0], state[1], Burst(*state[2:])
        idle = burst.remaining == 0  # such a row attends to one token, and writes to the scratch page
        positions = (first_positions + burst.step).masked_fill_(idle, 0)
        pages = page_table.gather(1, positions[:, None] // self._page_size)[:, 0].long()
        batch = PagedBatch(
            page_table=page_table,
            lengths=positions + 1,
            write_pages=pages.masked_fill_(idle, SCRATCH_PAGE),
            write_offsets=positions % self._page_size,
        )
        layout = PagedLayout(self._policy.fast.decode_kernel, self._cache, batch)
        features = self._policy.run(burst.tokens[:, None], positions[:, None], layout, slice(None))
        self._sampler.draw(burst, self._policy.logits(features.head_input))

    def _upload_places(self, rows: list[Row], size: int) -> tuple[Tensor, Tensor]:
        """Return the page table and the newest tokens' positions, padded to this many rows."""
        width = max(len(row.page_table) for row in rows)
        if self._graphs:  # each new width would take new graphs
            longest = max(row.sequence.max_length for row in rows)
            width = self._widest_table = max(self._widest_table, 1 << (longest // self._page_size).bit_length())
        page_table, positions = np.full((size, width), SCRATCH_PAGE, np.int32), np.zeros(size, np.int64)
        for number, row in enumerate(rows):
            page_table[number, : len(row.page_table)] = row.page_table
            positions[number] = row.sequence.length - 1
        return upload(page_table, self._policy.device), upload(positions, self._policy.device)

    def _prefill_prompts(self, prompts: list[CachedPrompt]) -> None:
        """Run the prompts as one prefix tree, so that a system prompt is computed once for all of them."""
        policy, cache = self._policy, self._cache
        for prompt in prompts:
            if known := policy.prefilled.get(prompt.key):  # the learner has run it, for its update
                prompt.last, own = known.last.head_input[0], cache.places([(prompt.pages, range(len(prompt.ids)))])
                for layer, (keys, values) in enumerate(known.layers):
                    cache.write(layer, own, keys, values)
        if not (prompts := [prompt for prompt in prompts if prompt.last is None]):
            return
        tree = PrefixTree.of([prompt.ids for prompt in prompts])
        places = cache.places([(prompt.pages, range(len(prompt.ids))) for prompt in prompts])
        tokens, ends = policy.tensor(np.concatenate(tree.paths)), policy.tensor([path[-1] for path in tree.paths])

        def store(layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            cache.write(layer, places, keys.index_select(2, tokens), values.index_select(2, tokens))
            return keys, values

        features = policy.run_branches(tree.ids, tree.positions, tree.branches, ends, store)
        for prompt, last in zip(prompts, features.head_input, strict=True):
            prompt.last = last

    def _logits_after_prompts(self, rows: list[Row]) -> Tensor:
        numbers = {prompt: number for number, prompt in enumerate({row.prompt: None for row in rows})}
        logits = self._policy.logits(torch.stack([prompt.last for prompt in numbers]))
        return logits.index_select(0, self._policy.tensor([numbers[row.prompt] for row in rows]))

    def _prefill_continuations(self, rows: list[Row]) -> Tensor:
        """Run what follows each row's cached tokens: a tool's result, or what it lost when it was preempted."""
        policy, cache = self._policy, self._cache
        new = [range(len(row.prompt.ids) + row.reused, row.sequence.length) for row in rows]
        written = cache.places([(row.page_table, own) for row, own in zip(rows, new, strict=True)])
        everything = cache.places([(row.page_table, range(row.sequence.length)) for row in rows])
        branches, start = [], 0  # the keys are each row's whole context, one row after another
        for own in new:
            branches.append(Branch(range(start + own.start, start + own.stop), (range(start, start + own.start),)))
            start += own.stop

        def through_cache(layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            cache.write(layer, written, keys, values)
            return cache.read(layer, everything)

        ids = np.concatenate([row.sequence.after_prompt[row.reused :] for row in rows])
        ends = policy.tensor(np.cumsum([len(own) for own in new]) - 1)
        return policy.logits(policy.run_branches(ids, np.concatenate(new), branches, ends, through_cache).head_input)


def padded_rows(rows: int) -> int:
    """Return the size of the graph that serves this many rows. An idle row costs little, and a capture much."""
    return max(_FEWEST_ROWS, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64
