"""Sequences laid out in one row, in which whatever they begin with alike stands once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headway.core.types import Ids

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Branch:
    """A stretch of the row: the tokens by which one sequence differs from all before it."""

    own: range
    past: tuple[range, ...]  # where the tokens that precede it lie


@dataclass(frozen=True, slots=True)
class PrefixTree:
    """The sequences' prefix trees, depth first. So token i follows token j just when j <= i < ends[j]."""

    ids: Ids
    positions: Indices
    ends: Indices
    branches: list[Branch]
    paths: list[Indices]  # for each sequence as given, where its tokens lie

    @classmethod
    def of(cls, sequences: Sequence[Ids]) -> PrefixTree:
        room = sum(map(len, sequences))
        ids, positions, ends = np.zeros(room, np.int32), np.zeros(room, np.int64), np.zeros(room, np.int64)
        branches, paths, path, size = [], {}, np.zeros(0, np.int64), 0
        for number in sorted(range(len(sequences)), key=lambda n: sequences[n].astype(">u4").tobytes()):
            sequence = sequences[number]
            differs = ids[path[: len(sequence)]] != sequence[: len(path)]
            common = int(differs.argmax()) if differs.any() else len(differs)
            new = np.arange(size, size + len(sequence) - common)
            if len(new):
                branches.append(Branch(range(size, size := size + len(new)), runs(path[:common])))
                ids[new], positions[new] = sequence[common:], np.arange(common, len(sequence))
            paths[number] = path = np.concatenate([path[:common], new])
            ends[path] = size
        return cls(ids[:size], positions[:size], ends[:size], branches, [paths[n] for n in range(len(sequences))])


def runs(indices: Indices) -> tuple[range, ...]:
    """Return rising indices as ranges."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
    return tuple(range(indices[a], indices[b - 1] + 1) for a, b in itertools.pairwise(edges) if a < b)
