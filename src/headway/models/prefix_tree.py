"""Sequences laid out in one row, in which each common prefix stands once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headway.types import Ids, common_length

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Branch:
    """A stretch of the row: the tokens by which one sequence differs from all before it."""

    own: range
    past: tuple[range, ...]  # where the tokens that precede it lie

    def keys(self) -> Indices:
        """Return where all the tokens that it attends to lie, in order."""
        return np.concatenate([np.arange(span.start, span.stop) for span in (*self.past, self.own)])


@dataclass(frozen=True, slots=True)
class PrefixTree:
    """The sequences' prefix trees, depth first."""

    ids: Ids
    positions: Indices
    branches: list[Branch]
    paths: list[Indices]  # for each sequence as given, where its tokens lie

    @classmethod
    def of(cls, sequences: Sequence[Ids]) -> PrefixTree:
        room = sum(map(len, sequences))
        ids, positions = np.zeros(room, np.int32), np.zeros(room, np.int64)
        branches, paths, path, size = [], {}, np.zeros(0, np.int64), 0
        for number in sorted(range(len(sequences)), key=lambda n: sequences[n].astype(">u4").tobytes()):
            sequence = sequences[number]
            common = common_length(ids[path], sequence)
            start = size
            size += len(sequence) - common
            if size > start:
                branches.append(Branch(range(start, size), runs(path[:common])))
                ids[start:size] = sequence[common:]
                positions[start:size] = np.arange(common, len(sequence))
            paths[number] = path = np.concatenate([path[:common], np.arange(start, size)])
        return cls(ids[:size], positions[:size], branches, [paths[n] for n in range(len(sequences))])


def within(branches: Sequence[Branch], stretch: range) -> list[Branch]:
    """Return the parts of the branches that lie in a stretch of the row. What is cut off in front becomes past."""
    parts = []
    for branch in branches:
        own = range(max(branch.own.start, stretch.start), min(branch.own.stop, stretch.stop))
        if own:
            before = range(branch.own.start, own.start)
            parts.append(Branch(own, (*branch.past, before) if before else branch.past))
    return parts


def runs(indices: Indices) -> tuple[range, ...]:
    """Return rising indices as ranges."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
    return tuple(range(indices[a], indices[b - 1] + 1) for a, b in itertools.pairwise(edges) if a < b)
