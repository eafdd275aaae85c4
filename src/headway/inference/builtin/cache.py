"""Keys and values for decoding: one copy of each prompt, and one row for each reply after it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from headway.models.attention import AttentionSpec, Pair, additive, visible
from headway.models.kernels.cpu.native import Native

_ROUNDING = 16  # lengths are rounded up, so that kernels see few distinct shapes


class Shelf:
    """Keys and values for each layer, [entry, key heads, time, width]."""

    def __init__(self) -> None:
        self.layers: list[Pair] = []
        self._entries = self._length = 0

    def reserve(self, entries: int, length: int) -> None:
        """Make room, with some to spare if it has to grow."""
        more = max(0, entries - self._entries), max(0, _round_up(length) - self._length)
        if self.layers and any(more):
            more = more[0] and max(more[0], self._entries // 4), more[1] and _round_up(max(more[1], self._length // 8))
            padding = (0, 0, 0, more[1], 0, 0, 0, more[0])
            for number, (keys, values) in enumerate(self.layers):
                self.layers[number] = F.pad(keys, padding), F.pad(values, padding)
        self._entries, self._length = self._entries + more[0], self._length + more[1]

    def span(self, needed: int) -> int:
        """Return how far to read. Reading to the end spares a copy, and keeps shapes the same from token to token."""
        return self._length if 2 * needed > self._length else _round_up(needed)

    def view(self, layer: int, entries: int, span: int) -> Pair:
        keys, values = self.layers[layer]
        if (entries, span) == (self._entries, self._length):
            return keys, values
        return keys[:entries, :, :span], values[:entries, :, :span]

    def places(self, times: Tensor, heads: int) -> Tensor:
        """Return where `put` is to write, given a time for each of the first entries."""
        return torch.arange(len(times) * heads, device=times.device) * self._length + times.repeat_interleave(heads)

    def put(self, layer: int, places: Tensor, keys: Tensor, values: Tensor) -> None:
        for buffer, new in zip(self.layers[layer], (keys, values), strict=True):
            buffer.view(-1, new.shape[3]).index_copy_(0, places, new.reshape(len(places), -1))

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

    def __init__(
        self,
        prompts: Shelf,
        replies: Shelf,
        seats: list[tuple[int, int, int]],
        device: torch.device,
        native: Native | None,
    ) -> None:
        """seats: for each row of `replies`, its prompt's slot and length, and how many of its own tokens are cached."""
        self._prompts, self._replies, self._native, self._layer = prompts, replies, native, -1
        slots, lengths, cached = zip(*seats, strict=True)
        by_slot: list[list[int]] = [[] for _ in range(max(slots) + 1)]
        for row, slot in enumerate(slots):
            by_slot[slot].append(row)
        self._rows, self._slots, self._members = len(seats), len(by_slot), max(map(len, by_slot))
        self._table = torch.tensor(seats, device=device)
        _, self._prompt_length, self._cached = self._table.T
        self.positions = self._prompt_length + self._cached
        self._prompt_span, self._reply_span = prompts.span(max(lengths)), replies.span(max(cached) + 1)
        # A grid of slots by members, in which row 0 fills the gaps; and where in it each row is.
        self._grid = torch.tensor([own + [0] * (self._members - len(own)) for own in by_slot], device=device)
        places = {row: (slot, member) for slot, own in enumerate(by_slot) for member, row in enumerate(own)}
        self._seats = torch.tensor([places[row] for row in range(self._rows)], device=device)
        self._orders: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # by the number of key heads
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec) -> Tensor:
        self._layer += 1
        cached = self._prompts.layers[self._layer], self._replies.layers[self._layer]
        if (
            self._native
            and (output := self._native.attend(query, (key, value), *cached, self._table, rule)) is not None
        ):
            return output
        rows, key_heads = key.shape[:2]
        if key_heads not in self._orders:
            head, (slot, member) = torch.arange(key_heads, device=key.device), self._seats.T[:, :, None]
            there = self._grid[:, None] * key_heads + head[:, None]
            back = (slot * key_heads + head) * self._members + member
            self._orders[key_heads] = self._replies.places(self._cached, key_heads), there.flatten(), back.flatten()
        self._replies.put(self._layer, self._orders[key_heads][0], key, value)
        prompt_keys, prompt_values = self._prompts.view(self._layer, self._slots, self._prompt_span)
        keys, values = self._replies.view(self._layer, self._rows, self._reply_span)
        query = (query * rule.scale).reshape(rows, key_heads, -1, query.shape[-1])
        scores = torch.cat([self._shared(query, prompt_keys.mT), query @ keys.mT], -1)
        weights = rule.capped(scores).add_(self._mask(rule.window, scores.dtype)).softmax(-1, value.dtype)
        on_prompt, on_reply = weights.split_with_sizes([self._prompt_span, self._reply_span], -1)
        output = self._shared(on_prompt, prompt_values).add_(on_reply @ values)
        return output.view(rows, 1, -1, output.shape[-1])

    def _shared(self, tensor: Tensor, matrices: Tensor) -> Tensor:
        """Multiply [rows, key heads, repeats, x] by each row's prompt's, which are [slots, key heads, x, y]."""
        rows, heads, repeats, width = tensor.shape
        _, there, back = self._orders[heads]
        grid = tensor.reshape(rows * heads, -1).index_select(0, there).view(self._slots, heads, -1, width)
        return (grid @ matrices).view(len(there), -1).index_select(0, back).view(rows, heads, repeats, -1)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            prompt, reply = (torch.arange(n, device=self._cached.device) for n in (self._prompt_span, self._reply_span))
            in_prompt = (prompt < self._prompt_length[:, None]) & visible(self.positions[:, None] - prompt, window)
            in_reply = visible(self._cached[:, None] - reply, window)
            self._masks[window] = additive(torch.cat([in_prompt, in_reply], dim=1), dtype)[:, None, None]
        return self._masks[window]


def _round_up(length: int) -> int:
    return -(-length // _ROUNDING) * _ROUNDING
