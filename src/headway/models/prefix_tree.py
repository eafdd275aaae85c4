"""Lay sequences out in one row, in which each common prefix appears once.

The sequences `a b c` and `a b d e` become the row `a b c d e`, with the positions 0 1 2 2 3. It has two branches:
`a b c`, which has no past, and `d e`, whose past is `a b`.
"""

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

    own: range  # where its tokens lie in the row
    past: tuple[range, ...]  # where the tokens that precede it lie

    def keys(self) -> Indices:
        """Return where all the tokens that it attends to lie, in order."""
        return np.concatenate([np.arange(span.start, span.stop) for span in (*self.past, self.own)])


@dataclass(frozen=True, slots=True)
class PrefixTree:
    """The sequences' prefix trees, depth first."""

    ids: Ids  # [time]: the row
    branches: list[Branch]
    paths: list[Indices]  # for each sequence as given, where its tokens lie

    @classmethod
    def of(cls, sequences: Sequence[Ids]) -> PrefixTree:
        """Build the tree. In lexicographic order, each sequence shares its longest prefix with the one before it."""
        room = sum(map(len, sequences))
        ids = np.zeros(room, np.int32)
        branches = []
        paths = {}
        path = np.zeros(0, np.int64)  # of the sequence before
        size = 0
        sort_keys = [sequence.astype(">u4").tobytes() for sequence in sequences]  # big-endian bytes sort as the ids do
        for number in sorted(range(len(sequences)), key=sort_keys.__getitem__):
            sequence = sequences[number]
            common = common_length(ids[path], sequence)
            start = size
            size += len(sequence) - common
            if size > start:
                branches.append(Branch(range(start, size), runs(path[:common])))
                ids[start:size] = sequence[common:]
            path = np.concatenate([path[:common], np.arange(start, size)])
            paths[number] = path
        return cls(ids[:size], branches, [paths[n] for n in range(len(sequences))])


def within(branches: Sequence[Branch], stretch: range) -> list[Branch]:
    """Return the parts of the branches that lie in a stretch of the row. What is cut off in front becomes past."""
    parts = []
    for branch in branches:
        own = range(max(branch.own.start, stretch.start), min(branch.own.stop, stretch.stop))
        if own:
            before = range(branch.own.start, own.start)
            parts.append(Branch(own, (*branch.past, before) if before else branch.past))
    return parts


def places_in_row(branches: Sequence[Branch]) -> Indices:
    """Return where each token lies in a row that holds just the branches' own tokens, or −1 if it is only past."""
    own = np.concatenate([np.arange(branch.own.start, branch.own.stop) for branch in branches])
    places = np.full(own.max() + 1, -1)
    places[own] = np.arange(len(own))
    return places


def runs(indices: Indices) -> tuple[range, ...]:
    """Return rising indices as ranges: [0, 1, 2, 5, 6] gives range(0, 3) and range(5, 7)."""
    breaks = np.flatnonzero(np.diff(indices) != 1) + 1
    edges = [0, *breaks, len(indices)]
    return tuple(range(indices[a], indices[b - 1] + 1) for a, b in itertools.pairwise(edges) if a < b)
