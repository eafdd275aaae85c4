"""The tokens of a pass, with the pictures among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.models.prefix_tree import Branch, Indices, PrefixTree, runs
from headway.picture import Picture, Pictures
from headway.types import Ids


class Context(NamedTuple):
    """A sequence that the model is to read from its start."""

    ids: Ids
    pictures: Pictures = ()


@dataclass(frozen=True, slots=True)
class Tokens:
    """A sequence or a row, in which each token of a picture has a negative id of its own.

    So equal ids mean equal inputs, and a prefix tree shares a picture only with itself.
    """

    ids: Ids  # [time], or [batch, time]. The id −1 − n stands for part n of the pass's pictures
    positions: Indices  # the same shape; with one more axis at the end if positions have several coordinates
    parts: Mapping[Picture, range] = field(default_factory=dict)  # which of those parts are each picture's

    def __getitem__(self, index: slice | range) -> Tokens:
        return replace(self, ids=self.ids[index], positions=self.positions[index])

    @property
    def in_picture(self) -> NDArray[np.bool_]:
        return self.ids < 0

    def padded(self, before: int, after: int) -> Tokens:
        ids = np.pad(self.ids, (before, after))
        positions = np.pad(self.positions, [(before, after), (0, 0)][: self.positions.ndim])
        return replace(self, ids=ids, positions=positions)

    @classmethod
    def joined(cls, sequences: Sequence[Tokens]) -> Tokens:
        """Return some sequences of one pass, end to end."""
        ids = np.concatenate([tokens.ids for tokens in sequences])
        return cls(ids, np.concatenate([tokens.positions for tokens in sequences]), sequences[0].parts)

    @classmethod
    def stacked(cls, sequences: Sequence[Tokens]) -> Tokens:
        """Return some equally long sequences of one pass as a batch."""
        ids = np.stack([tokens.ids for tokens in sequences])
        return cls(ids, np.stack([tokens.positions for tokens in sequences]), sequences[0].parts)


def as_tree(sequences: Sequence[Tokens]) -> tuple[PrefixTree, Tokens]:
    """Return the prefix tree of some sequences of one pass, and its row."""
    tree = PrefixTree.of([tokens.ids for tokens in sequences])
    positions = np.zeros((len(tree.ids), *sequences[0].positions.shape[1:]), np.int64)
    for tokens, path in zip(sequences, tree.paths, strict=True):
        positions[path] = tokens.positions
    return tree, Tokens(tree.ids, positions, sequences[0].parts)


def picture_branches(row: Tokens, branches: Sequence[Branch]) -> list[Branch]:
    """Return each unbroken run of picture tokens in a row of these branches, with all that precedes it."""
    found = []
    start = 0
    for branch in branches:
        in_picture = row.in_picture[start : start + len(branch.own)]
        start += len(branch.own)
        for own in runs(branch.own.start + np.flatnonzero(in_picture)):
            found.append(Branch(own, (*branch.past, range(branch.own.start, own.start))))
    return found
