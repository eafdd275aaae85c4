"""The tensors of the paged KV cache. The scheduler says which page is whose."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.models.attention import KeysValues
from headway.models.devices import upload
from headway.models.kernels import paged

Places = tuple[Tensor, Tensor]  # each token's page, and its offset there; both [tokens]


class KVCache:
    """Keys and values for each layer, [pages, key heads, page size, width]. A layer is allocated at its first write."""

    def __init__(self, page_size: int, device: torch.device, *, poisoned: bool = False) -> None:
        """A `poisoned` cache starts full of NaN, so that the load check sees any read of what was never written."""
        self.layers: list[KeysValues] = []
        self._page_size = page_size
        self._device = device
        self._poisoned = poisoned
        self._pages = 0

    def grow(self, pages: int) -> None:
        """Enlarge every layer to this many pages, keeping what it holds."""
        for number, (keys, values) in enumerate(self.layers):
            self.layers[number] = self._allocate(keys, pages), self._allocate(values, pages)
            for larger, old in zip(self.layers[number], (keys, values), strict=True):
                larger[: self._pages] = old
        self._pages = pages

    def places(self, stretches: list[tuple[list[int], range]]) -> Places:
        """Return where some positions lie, given a page table and its positions for each of several sequences."""
        slots: list[NDArray[np.int64]] = []
        for page_table, positions in stretches:
            at = np.arange(positions.start, positions.stop)
            own_pages = np.array(page_table)[at // self._page_size]
            slots.append(own_pages * self._page_size + at % self._page_size)
        pages_and_offsets = np.stack(np.divmod(np.concatenate(slots), self._page_size))
        pages, offsets = upload(pages_and_offsets, self._device)
        return pages, offsets

    def write(self, layer: int, places: Places, keys: Tensor, values: Tensor) -> None:
        """Store keys and values of [1, key heads, tokens, width]."""
        if layer == len(self.layers):
            self.layers.append((self._allocate(keys, self._pages), self._allocate(values, self._pages)))
        paged.write(self.layers[layer], *places, (keys[0].transpose(0, 1), values[0].transpose(0, 1)))

    def read(self, layer: int, places: Places) -> KeysValues:
        """Return keys and values of [1, key heads, tokens, width]."""
        pages, offsets = places
        keys, values = (buffer[pages, :, offsets].transpose(0, 1)[None] for buffer in self.layers[layer])
        return keys, values

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        source, target = upload(np.array([sources, targets], np.int64), self._device)
        for layer in self.layers:
            for buffer in layer:
                buffer.index_copy_(0, target, buffer.index_select(0, source))

    def _allocate(self, like: Tensor, pages: int) -> Tensor:
        buffer = like.new_empty(pages, like.shape[1], self._page_size, like.shape[3])
        return buffer.fill_(torch.nan) if self._poisoned else buffer
