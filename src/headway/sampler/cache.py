"""Preallocated keys and values for decoding: one copy of each prompt, and one row for each reply."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from headway.model.attention import Rule, additive, visible

_ROUNDING = 16  # lengths are rounded up, so that kernels see few distinct shapes


@dataclass(frozen=True, slots=True)
class Seat:
    """Where a reply's prompt is kept, and which of that prompt's replies it is."""

    slot: int
    member: int
    prompt_length: int


class Cache:
    """Live replies fill rows 0 to n − 1. Buffers are [slot or row, key heads, time, width], a pair for each layer."""

    def __init__(self, *, slots: int, members: int, rows: int, prompt_length: int, reply_length: int) -> None:
        self.members = members
        self._shapes = (slots, _round_up(prompt_length)), (rows, _round_up(reply_length))
        self.prompts: list[tuple[Tensor, Tensor]] = []
        self.replies: list[tuple[Tensor, Tensor]] = []

    def keep_prompt(self, layer: int, slot: int, keys: Tensor, values: Tensor) -> None:
        if layer == len(self.prompts):
            for buffers, (count, length) in zip((self.prompts, self.replies), self._shapes, strict=True):
                k, v = (like.new_zeros(count, like.shape[1], length, like.shape[3]) for like in (keys, values))
                buffers.append((k, v))
        for buffer, new in zip(self.prompts[layer], (keys, values), strict=True):
            buffer[slot, :, : new.shape[2]] = new[0]

    def move_rows(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for pair in self.replies:
            for buffer in pair:
                buffer[targets, :, :length] = buffer[sources, :, :length]


class Step:
    """The layout of one decoding pass: a token for each live reply.

    A prompt's replies are gathered into one block of queries, so its keys are read once for all of them.
    """

    def __init__(self, cache: Cache, seats: list[Seat], cached: list[int], device: torch.device) -> None:
        """cached: how many of each reply's tokens the cache holds already."""
        self._cache, self._layer = cache, 0
        table = [
            [seat.slot for seat in seats],
            [seat.member for seat in seats],
            [s.prompt_length for s in seats],
            cached,
        ]
        self._slot, self._member, self._prompt_length, self._cached = torch.tensor(table, device=device)
        self._row = torch.arange(len(seats), device=device)
        self.positions = self._prompt_length + self._cached
        self._slots, self._prompt_span, self._reply_span = (
            max(table[0]) + 1,
            _round_up(max(table[2])),
            _round_up(max(cached) + 1),
        )
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        rows, key_heads = key.shape[:2]
        prompt_keys, prompt_values = (
            b[: self._slots, :, : self._prompt_span] for b in self._cache.prompts[self._layer]
        )
        keys, values = (buffer[:rows, :, : self._reply_span] for buffer in self._cache.replies[self._layer])
        self._layer += 1
        keys[self._row, :, self._cached] = key[:, :, 0]
        values[self._row, :, self._cached] = value[:, :, 0]

        query = query.reshape(rows, key_heads, -1, query.shape[-1])
        scores = torch.cat(
            [self._by_row(rule.scores(self._by_prompt(query), prompt_keys)), rule.scores(query, keys)], -1
        )
        weights = (scores + self._mask(rule.window, scores.dtype)).softmax(-1).to(value.dtype)
        on_prompt, on_reply = weights.split([self._prompt_span, self._reply_span], dim=-1)
        output = self._by_row(self._by_prompt(on_prompt) @ prompt_values) + on_reply @ values
        return torch.reshape(output, (rows, 1, -1, output.shape[-1]))

    def _by_prompt(self, tensor: Tensor) -> Tensor:
        """[rows, key heads, repeats, x] to [slots, key heads, members × repeats, x]."""
        grid = tensor.new_zeros(self._slots, tensor.shape[1], self._cache.members, *tensor.shape[2:])
        grid[self._slot, :, self._member] = tensor
        return grid.flatten(2, 3)

    def _by_row(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (self._cache.members, -1))[self._slot, :, self._member]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            prompt, reply = (torch.arange(n, device=self._row.device) for n in (self._prompt_span, self._reply_span))
            in_prompt = (prompt < self._prompt_length[:, None]) & visible(self.positions[:, None] - prompt, window)
            in_reply = visible(self._cached[:, None] - reply, window)
            self._masks[window] = additive(torch.cat([in_prompt, in_reply], dim=1), dtype)[:, None, None]
        return self._masks[window]


def _round_up(length: int) -> int:
    return -(-length // _ROUNDING) * _ROUNDING
