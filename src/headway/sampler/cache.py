"""Preallocated keys and values for decoding: one copy of each prompt, and one row for each reply after it."""

from __future__ import annotations

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from headway.model.attention import Rule, additive, visible

_ROUNDING = 16  # lengths are rounded up, so that kernels see few distinct shapes
Pair = tuple[Tensor, Tensor]


class Shelf:
    """Keys and values for each layer, [entry, key heads, time, width]."""

    def __init__(self) -> None:
        self.layers: list[Pair] = []
        self._entries = self._length = 0

    def reserve(self, entries: int, length: int) -> None:
        """Make room, with some to spare if it has to grow."""
        more = max(0, entries - self._entries), max(0, _round_up(length) - self._length)
        if self.layers and any(more):
            more = more[0] and max(more[0], self._entries // 4), more[1] and _round_up(more[1] + self._length // 4)
            padding = (0, 0, 0, more[1], 0, 0, 0, more[0])
            for number, (keys, values) in enumerate(self.layers):
                self.layers[number] = F.pad(keys, padding), F.pad(values, padding)
        self._entries, self._length = self._entries + more[0], self._length + more[1]

    def write(self, layer: int, entry: int, start: int, keys: Tensor, values: Tensor) -> None:
        if layer == len(self.layers):
            self.allocate(keys, values)
        for buffer, new in zip(self.layers[layer], (keys, values), strict=True):
            buffer[entry, :, start : start + new.shape[2]] = new[0]

    def allocate(self, keys: Tensor, values: Tensor) -> None:
        """Add a layer for keys and values like these."""
        k, v = (like.new_zeros(self._entries, like.shape[1], self._length, like.shape[3]) for like in (keys, values))
        self.layers.append((k, v))

    def read(self, layer: int, entry: int, length: int) -> Pair:
        keys, values = self.layers[layer]
        return keys[entry : entry + 1, :, :length], values[entry : entry + 1, :, :length]

    def move(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for pair in self.layers:
            for buffer in pair:
                buffer[targets, :, :length] = buffer[sources, :, :length]


class Step:
    """The layout of one decoding pass: a token for each live reply.

    A prompt's replies are gathered into one block of queries, so its keys are read once for all of them.
    """

    def __init__(self, prompts: Shelf, replies: Shelf, seats: list[tuple[int, int, int]], device: torch.device) -> None:
        """seats: for each row of `replies`, its prompt's slot and length, and how many of its own tokens are cached."""
        self._prompts, self._replies, self._layer = prompts, replies, 0
        slots, lengths, cached = zip(*seats, strict=True)
        sizes, members = Counter[int](), []
        for slot in slots:
            members.append(sizes[slot])
            sizes[slot] += 1
        table = torch.tensor([slots, members, lengths, cached], device=device)
        self._slot, self._member, self._prompt_length, self._cached = table
        self._row = torch.arange(len(seats), device=device)
        self.positions = self._prompt_length + self._cached
        self._slots, self._members = max(slots) + 1, max(members) + 1
        self._prompt_span, self._reply_span = _round_up(max(lengths)), _round_up(max(cached) + 1)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        rows, key_heads = key.shape[:2]
        prompt_keys, prompt_values = (
            b[: self._slots, :, : self._prompt_span] for b in self._prompts.layers[self._layer]
        )
        keys, values = (buffer[:rows, :, : self._reply_span] for buffer in self._replies.layers[self._layer])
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
        grid = tensor.new_zeros(self._slots, tensor.shape[1], self._members, *tensor.shape[2:])
        grid[self._slot, :, self._member] = tensor
        return grid.flatten(2, 3)

    def _by_row(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (self._members, -1))[self._slot, :, self._member]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            prompt, reply = (torch.arange(n, device=self._row.device) for n in (self._prompt_span, self._reply_span))
            in_prompt = (prompt < self._prompt_length[:, None]) & visible(self.positions[:, None] - prompt, window)
            in_reply = visible(self._cached[:, None] - reply, window)
            self._masks[window] = additive(torch.cat([in_prompt, in_reply], dim=1), dtype)[:, None, None]
        return self._masks[window]


def _round_up(length: int) -> int:
    return -(-length // _ROUNDING) * _ROUNDING
