"""Run a mixer over a row of branches: a shared beginning once, and then each branch from the state that it leaves.

The row is cut into pieces, which a mixer runs as the rows of a batch. A piece that ends at a fork hands its state on,
with its graph, so the gradient of every branch flows back into it. A fork costs a call of its own. So where branches
share only a few tokens, each runs those again instead.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headway.models.attention import Mixer, State
from headway.models.devices import upload
from headway.models.prefix_tree import Branch, Indices, places_in_row
from headway.types import Flags

WORTH_A_FORK = 64  # tokens that it must save
_SHORTEST = 2  # for one token a mixer updates its state in place, which has no gradient
_SHORT = 64  # pieces up to this length share a call whatever the padding, since a mixer works in such chunks
_LEAST_FILL = 0.7  # of a call's longest piece, that a longer one must have to join it


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class _Piece:
    """Consecutive tokens of one sequence. Tokens are numbered as the branches number them."""

    tokens: Indices
    repeated: int  # how many of the first belong to another piece, and are run only for their state
    after: int | None  # the token whose state it starts from; None at the start of a sequence
    depth: int  # how many forks come before it
    keeps_state: bool  # whether the state at its end is needed. If not, it can be padded


class StateForks:
    """The calls that run a mixer over one row. They are planned once, and then serve every layer."""

    def __init__(self, branches: list[Branch], device: torch.device, ends: Collection[int] = ()) -> None:
        """`ends` are tokens whose states are wanted."""
        in_row = places_in_row(branches)
        self._calls = _calls(_pieces(branches, in_row, ends))
        inputs = []
        outputs = np.zeros(sum(len(branch.own) for branch in branches), np.int64)
        start = 0
        for call in self._calls:
            length = _padded_length(call)
            for piece in call:
                places = in_row[piece.tokens]
                inputs.append(np.pad(places, (0, length - len(places)), mode="edge"))
                outputs[places[piece.repeated :]] = start + np.arange(piece.repeated, len(places))
                start += length
        self._inputs = upload(np.concatenate(inputs), device)  # where in the row each call's tokens lie
        self._outputs = upload(outputs, device)  # where among those each token of the row lies

    def run(self, mixer: Mixer, hidden: Tensor, before: Mapping[int, State]) -> tuple[Tensor, dict[int, State]]:
        """Return the mixer's output, and the state after each fork and each of `ends`. Tensors are [1, time, width].

        `before` has the state after each token that precedes a branch and is not in the row.
        """
        states = dict(before)
        sizes = [len(call) * _padded_length(call) for call in self._calls]
        inputs = hidden[0].index_select(0, self._inputs).split(sizes)
        outputs = []
        for call, tokens in zip(self._calls, inputs, strict=True):
            starts = [states[piece.after] for piece in call if piece.after is not None]
            output, state = mixer(tokens.unflatten(0, (len(call), -1)), joined(starts))
            outputs.append(output.flatten(0, 1))
            if call[0].keeps_state:
                for row, piece in enumerate(call):
                    states[int(piece.tokens[-1])] = {name: tensor[row : row + 1] for name, tensor in state.items()}
        return torch.cat(outputs).index_select(0, self._outputs)[None], states


def joined(states: list[State]) -> State:
    """Return a copy of some states as the rows of one."""
    return {name: torch.cat([state[name] for state in states]) for name in states[0]} if states else {}


def _pieces(branches: list[Branch], in_row: Indices, ends: Collection[int]) -> list[_Piece]:
    """Cut each branch at the ends that are wanted, and at the forks that save enough."""
    may_cut, descendants = _forks(branches, len(in_row))
    may_cut[list(ends)] = True
    has_state = in_row < 0  # a token that is not in the row was run earlier
    depths: dict[int | None, int] = {}  # of what follows each cut
    pieces = []
    for branch in branches:
        path = branch.keys()
        first_own = len(path) - len(branch.own)
        start = int(np.flatnonzero(has_state[path]).max(initial=-1)) + 1
        cuts = first_own + np.flatnonzero(may_cut[path[first_own:]]) + 1
        for stop in sorted({*cuts.tolist(), len(path)}):
            last = int(path[stop - 1])
            saves_enough = stop - start >= _SHORTEST and (stop - start) * descendants[last] >= WORTH_A_FORK
            keeps_state = bool(saves_enough) or last in ends
            if not (keeps_state or stop == len(path)):
                continue
            after = int(path[start - 1]) if start else None
            depth = depths.get(after, 0)
            repeated = max(0, first_own - start)
            pieces.append(
                _Piece(tokens=path[start:stop], repeated=repeated, after=after, depth=depth, keeps_state=keeps_state)
            )
            if keeps_state:
                has_state[last] = True
                depths[last] = depth + 1
            start = stop
    return pieces


def _forks(branches: list[Branch], tokens: int) -> tuple[Flags, Indices]:
    """Return for each token whether a branch starts right after it, and how many branches have it in their past."""
    is_fork = np.zeros(tokens, np.bool_)
    descendants = np.zeros(tokens, np.int64)
    for branch in branches:
        for span in branch.past:
            descendants[span.start : span.stop] += 1
        if branch.past:
            is_fork[branch.past[-1][-1]] = True
    return is_fork, descendants


def _calls(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Group the pieces into batches, in an order in which every state is ready before it is needed."""
    exact: dict[tuple[int, bool, int], list[_Piece]] = {}  # padding would change their states
    padded: list[list[_Piece]] = []
    for piece in sorted(pieces, key=lambda piece: (piece.after is None, -len(piece.tokens))):
        if piece.keeps_state:
            exact.setdefault((piece.depth, piece.after is None, len(piece.tokens)), []).append(piece)
        elif padded and _can_join(padded[-1][0], piece):
            padded[-1].append(piece)
        else:
            padded.append([piece])
    return [exact[key] for key in sorted(exact)] + padded


def _can_join(longest: _Piece, piece: _Piece) -> bool:
    length = len(longest.tokens)
    same_start = (longest.after is None) == (piece.after is None)
    return same_start and (length <= _SHORT or len(piece.tokens) >= _LEAST_FILL * length)


def _padded_length(call: list[_Piece]) -> int:
    longest = call[0]
    return len(longest.tokens) if longest.keeps_state else max(_SHORTEST, len(longest.tokens))
