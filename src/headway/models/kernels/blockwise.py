"""Attention over a row of branches in plain torch, a block of queries at a time.

It serves the CPU, and on a GPU whatever flash attention cannot do. Scores are never rounded to half precision: real
models have scores in the hundreds, where bfloat16 moves in steps of 2.
"""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headway.models.attention import AttentionSpec
from headway.models.devices import upload
from headway.models.prefix_tree import Branch, Indices, runs
from headway.utils.progress import tick

_BLOCK = 192  # queries in one call
_GPU_BLOCK = 1024  # the same on a GPU, where the fused kernel keeps no scores
_SMALL = 1 << 19  # queries × keys up to which, in half precision on a CPU, two plain products beat the fused kernel
_LARGEST_MASK = 1 << 22  # queries × keys, above which a branch with a past attends in blocks


@dataclass(slots=True)
class _Call:
    """Neighbouring branches that attend together."""

    branches: list[Branch]
    keys: Indices
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window

    @property
    def queries(self) -> int:
        return sum(len(branch.own) for branch in self.branches)

    def mask(self, window: int | None, device: torch.device) -> Tensor:
        """Return the additive mask, [queries, keys]."""
        if window not in self.masks:
            allowed = np.zeros((self.queries, len(self.keys)), np.bool_)
            row = 0
            for branch in self.branches:
                keys = branch.keys()
                count = len(branch.own)
                distance = np.arange(len(keys) - count, len(keys))[:, None] - np.arange(len(keys))
                allowed[row : row + count, np.searchsorted(self.keys, keys)] = _visible(distance, window)
                row += count
            self.masks[window] = _additive(upload(allowed, device))
        return self.masks[window]


class BlockwiseAttention:
    """Causal attention for the branches of one row. It is planned once, and then serves every layer."""

    def __init__(self, branches: list[Branch]) -> None:
        self._calls = _calls(branches)
        self._causal_masks: dict[tuple[int, int, int | None], Tensor] = {}  # shared by all layers
        # Keys are split once and joined for each call. Slices would each get a gradient the size of the row.
        spans = [runs(call.keys) for call in self._calls]
        cuts = {0}
        for span in itertools.chain.from_iterable(spans):
            cuts.update((span.start, span.stop))
        self._cuts = sorted(cuts)
        self._pieces = [self._pieces_of(call_spans) for call_spans in spans]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Map [1, heads, time, width] inputs to [1, time, heads, width]."""
        queries = query.split([call.queries for call in self._calls], dim=2)
        sizes = [stop - start for start, stop in itertools.pairwise([*self._cuts, key.shape[2]])]
        keys = key.split(sizes, dim=2)
        values = value.split(sizes, dim=2)
        outputs = []
        for call, pieces, q in zip(self._calls, self._pieces, queries, strict=True):
            k = torch.cat([keys[piece] for piece in pieces], dim=2)
            v = torch.cat([values[piece] for piece in pieces], dim=2)
            if len(call.branches) == 1:
                outputs.append(self._causal(q, k, v, spec))
            else:
                outputs.append(_masked(q, k, v, spec, call.mask(spec.window, q.device)))
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _pieces_of(self, spans: tuple[range, ...]) -> list[int]:
        """Return the numbers of the pieces, each from one cut to the next, that make up these spans of the keys."""
        pieces: list[int] = []
        for span in spans:
            first = bisect.bisect_left(self._cuts, span.start)
            end = bisect.bisect_left(self._cuts, span.stop)
            pieces.extend(range(first, end))
        return pieces

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Attend from queries that are the last positions of the keys. All tensors are [1, heads, time, width]."""
        count, length = query.shape[2], key.shape[2]
        if _plain_is_faster(query, length):
            return self._in_blocks(query, key, value, spec, recompute=False)
        windowed = spec.window and spec.window < length
        mask_too_large = count < length and count * length > _LARGEST_MASK
        if windowed or not spec.is_plain_softmax or mask_too_large:
            return self._in_blocks(query, key, value, spec, recompute=True)
        mask = None if count == length else self._causal_mask(query, length, None)
        return _fused(query, key, value, spec, mask)

    def _in_blocks(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, *, recompute: bool) -> Tensor:
        """Attend a block of queries at a time. A block skips the keys after it.

        With `recompute`, its mask and scores are computed again for the gradient, which keeps memory linear.
        """

        def attend(block: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            mask = self._causal_mask(block, keys.shape[2], spec.window, keep=not recompute)
            return _masked(block, keys, values, spec, mask)

        size = _GPU_BLOCK if query.is_cuda and spec.is_plain_softmax else _BLOCK
        outputs = []
        end = key.shape[2] - query.shape[2]
        block_count = -(-query.shape[2] // size)  # rounded up
        for block in query.chunk(block_count, dim=2):
            start = max(0, end + 1 - spec.window) if spec.window else 0
            end += block.shape[2]
            inputs = block, key[:, :, start:end], value[:, :, start:end]
            if recompute:
                outputs.append(checkpoint(attend, *inputs, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(attend(*inputs))
            tick()
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _causal_mask(self, query: Tensor, length: int, window: int | None, *, keep: bool = True) -> Tensor:
        """Return the additive mask, [queries, length], for queries that are the last of `length` keys."""
        count = query.shape[2]
        mask = self._causal_masks.get((count, length, window))
        if mask is None:
            positions = torch.arange(length, device=query.device)
            mask = _additive(_visible(positions[length - count :, None] - positions, window))
            if keep or count * length <= _SMALL:  # all the blocks' masks together would be square
                self._causal_masks[count, length, window] = mask
        return mask


class TwoWayAttention:
    """Attention for stretches of a row in which a token sees the whole of its own stretch, and that one's past."""

    def __init__(self, stretches: list[Branch], in_row: Indices, device: torch.device) -> None:
        keys = [stretch.keys() for stretch in stretches]
        self._query_counts = [len(stretch.own) for stretch in stretches]
        self._key_counts = [len(own) for own in keys]
        self._queries = upload(np.concatenate([in_row[stretch.own] for stretch in stretches]), device)
        self._keys = upload(np.concatenate(keys), device)

    def replace(self, output: Tensor, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Return causal attention's output, [1, time, heads, width], with that of these stretches computed anew."""
        queries = query.index_select(2, self._queries).split(self._query_counts, dim=2)
        keys = key.index_select(2, self._keys).split(self._key_counts, dim=2)
        values = value.index_select(2, self._keys).split(self._key_counts, dim=2)
        outputs = []
        for q, k, v in zip(queries, keys, values, strict=True):
            positions = torch.arange(k.shape[2], device=k.device)
            distance = positions[-q.shape[2] :, None] - positions
            outputs.append(_masked(q, k, v, spec, _additive(distance < (spec.window or k.shape[2]))))
        return output.index_copy(1, self._queries, torch.cat(outputs, dim=2).transpose(1, 2))


def _calls(branches: list[Branch]) -> list[_Call]:
    """Group the branches into calls.

    Short neighbours share a call, since starting one costs more than the work that a mask then wastes.
    """
    calls: list[_Call] = []
    for branch in branches:
        keys = branch.keys()
        joined = _joined(calls[-1], branch, keys) if calls else None
        if joined:
            calls[-1] = joined
        else:
            calls.append(_Call([branch], keys))
    return calls


def _joined(call: _Call, branch: Branch, keys: Indices) -> _Call | None:
    """Return the call with one more branch and its keys, or None if that would be too large."""
    queries = call.queries + len(branch.own)
    if queries > _BLOCK:
        return None
    all_keys = np.union1d(call.keys, keys)
    if queries * len(all_keys) > _SMALL:
        return None
    return _Call([*call.branches, branch], all_keys)


def _plain_is_faster(query: Tensor, length: int) -> bool:
    return query.is_cpu and query.dtype != torch.float32 and query.shape[2] * length <= _SMALL


def _masked(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: Tensor) -> Tensor:
    """Attend under an additive mask of [queries, keys]. The other tensors are [1, heads, time, width]."""
    if not spec.is_plain_softmax or _plain_is_faster(query, key.shape[2]):
        return _explicit(query, key, value, spec, mask)
    return _fused(query, key, value, spec, mask)


def _explicit(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: Tensor) -> Tensor:
    """Attend by two matrix products, with the scores in float32."""
    _, heads, count, width = query.shape
    _, key_heads, length, _ = key.shape
    with torch.autocast(query.device.type, enabled=False):
        grouped_query = (query.float() * spec.scale).reshape(1, key_heads, -1, width)  # by the key head that they share
        scores = spec.capped(grouped_query @ key.float().mT)
        scores.detach().view(heads, count, length).add_(mask)  # a constant term leaves the gradient as it is
        weights = spec.weights(scores.view(heads, count, length)).to(value.dtype).reshape(scores.shape)
        return (weights @ value).view(1, heads, count, -1)


def _fused(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: Tensor | None) -> Tensor:
    """Attend by torch's fused kernel. With no mask, attention is causal."""
    if query.is_cuda:  # its memory-efficient kernel wants a key head for each query head
        repeats = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(repeats, dim=1)
        value = value.repeat_interleave(repeats, dim=1)
    bias = None if mask is None else mask.to(query.dtype)
    return F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=mask is None, scale=spec.scale, enable_gqa=query.is_cpu
    )


def _visible(distance: Any, window: int | None) -> Any:
    """Return whether a query may see a key that lies this many positions before it."""
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _additive(allowed: Tensor) -> Tensor:
    """Turn a boolean mask into one to add to the scores: 0 where allowed, and −inf elsewhere."""
    return torch.zeros(allowed.shape, device=allowed.device).masked_fill_(~allowed, -torch.inf)
