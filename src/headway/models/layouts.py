"""Rows of tokens for learning and for prefilling, and the attention calls that each needs."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headway.distributed.process_group import ProcessGroup
from headway.models.attention import BLOCK, SMALL, AttentionSpec, Kernels, Pair, additive, visible
from headway.models.prefix_tree import Branch, Indices, PrefixTree, runs

# Given a layer, a piece and its keys and values: cache them, and return them after any that came before.
Keep = Callable[[int, int, Tensor, Tensor], Pair]


class Pieces:
    """A row of stretches that have nothing in common."""

    def __init__(self, sizes: list[int], keep: Keep = lambda layer, piece, keys, values: (keys, values)) -> None:
        self._sizes, self._keep, self._kernels = sizes, keep, Kernels()
        self.rules: list[AttentionSpec] = []  # one for each layer so far

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec) -> Tensor:
        pieces = zip(*(tensor.split(self._sizes, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = [
            self._kernels.causal(q, *self._keep(len(self.rules), number, k, v), rule)
            for number, (q, k, v) in enumerate(pieces)
        ]
        self.rules.append(rule)
        return _joined(outputs)


@dataclass(slots=True)
class _Call:
    queries: range
    keys: Indices
    lone: bool  # one branch, and so merely causal
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window


class Packed:
    """A forest's row. A branch attends to itself and its past, so no mask is as wide and as high as the row."""

    def __init__(self, forest: PrefixTree, known: Sequence[Pair] = ()) -> None:
        """known: each layer's keys and values for the first branch, which the row then leaves out."""
        self._forest, self._known, self._kernels = forest, iter(known), Kernels()
        self._calls = _calls(forest.branches[bool(known) :])
        # Keys are split once and joined for each call. Slices would each get a gradient the size of the row.
        spans = [runs(call.keys) for call in self._calls]
        cuts = sorted({0, len(forest.ids), *(x for own in spans for span in own for x in (span.start, span.stop))})
        self._sizes = [b - a for a, b in itertools.pairwise(cuts)]
        self._parts = [
            [
                n
                for span in own
                for n in range(bisect.bisect_left(cuts, span.start), bisect.bisect_left(cuts, span.stop))
            ]
            for own in spans
        ]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec) -> Tensor:
        if known := next(self._known, None):
            key, value = torch.cat([known[0], key], dim=2), torch.cat([known[1], value], dim=2)
        queries = query.split([len(call.queries) for call in self._calls], dim=2)
        split, outputs = [tensor.split(self._sizes, dim=2) for tensor in (key, value)], []
        for call, parts, q in zip(self._calls, self._parts, queries, strict=True):
            k, v = (torch.cat([pieces[n] for n in parts], dim=2) for pieces in split)
            if call.lone:
                outputs.append(self._kernels.causal(q, k, v, rule))
            else:
                outputs.append(self._kernels.masked(q, k, v, rule, self._mask(call, rule.window, q)))
        return _joined(outputs)

    def _mask(self, call: _Call, window: int | None, like: Tensor) -> Tensor:
        if window not in call.masks:
            forest, queries = self._forest, np.array(call.queries)[:, None]
            follows = torch.from_numpy((call.keys <= queries) & (queries < forest.ends[call.keys]))
            near = visible(torch.from_numpy(forest.positions[queries] - forest.positions[call.keys]), window)
            call.masks[window] = additive((follows & near).to(like.device), like.dtype)
        return call.masks[window]


def _calls(branches: list[Branch]) -> list[_Call]:
    """Short neighbours share a call, since starting one costs more than the work that a mask then wastes."""
    calls: list[_Call] = []
    for branch in branches:
        keys = np.concatenate([np.arange(span.start, span.stop) for span in (*branch.past, branch.own)])
        if calls and len(queries := range(calls[-1].queries.start, branch.own.stop)) <= BLOCK:
            both = np.union1d(calls[-1].keys, keys)
            if len(queries) * len(both) <= SMALL:
                calls[-1] = _Call(queries, both, lone=False)
                continue
        calls.append(_Call(branch.own, keys, lone=True))
    return calls


class Split:
    """A forest's row, of which each learner holds an equal stretch. Only keys and values are exchanged."""

    def __init__(self, forest: PrefixTree, ranks: ProcessGroup) -> None:
        """The row must be padded to a multiple of the number of ranks."""
        size, self._ranks, self._kernels = len(forest.ids), ranks, Kernels()
        self._branches = [*forest.branches, Branch(range(size, size + -size % ranks.size), ())]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec) -> Tensor:
        key, value = (self._ranks.concatenate(tensor, 2) for tensor in (key, value))
        low, outputs = self._ranks.rank * query.shape[2], []
        for branch in self._branches:
            first, end = max(branch.own.start, low), min(branch.own.stop, low + query.shape[2])
            if first < end:
                seen = [*branch.past, range(branch.own.start, end)]
                k, v = (torch.cat([x[:, :, at.start : at.stop] for at in seen], dim=2) for x in (key, value))
                outputs.append(self._kernels.causal(query[:, :, first - low : end - low], k, v, rule))
        return _joined(outputs)


def _joined(outputs: list[Tensor]) -> Tensor:
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
