"""The layout of a row of many tokens, for learning and for prefill."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from headway.models.attention import AttentionSpec, KeysValues
from headway.models.kernels.blockwise import BlockwiseAttention
from headway.models.kernels.cuda import flash
from headway.models.prefix_tree import Branch

# Given a layer's number and the row's keys and values, [1, heads, time, width], return all that the branches index.
KeySource = Callable[[int, Tensor, Tensor], KeysValues]


class TreeLayout:
    """Attention over a row of branches. Each attends to itself and its past, so no [time, time] mask is built."""

    def __init__(
        self, branches: list[Branch], device: torch.device, *, use_flash: bool, keys: KeySource | None = None
    ) -> None:
        """The row holds the branches' own tokens, in order. `keys` may cache their keys, or add earlier ones."""
        self._branches = branches
        self._device = device
        self._use_flash = use_flash
        self._keys = keys

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Map [1, heads, time, width] inputs to [1, time, heads, width], by flash attention where that can serve."""
        if self._keys:
            key, value = self._keys(layer, key, value)
        if self._use_flash and flash.obstacle(query.dtype, key.shape[-1], value.shape[-1], spec) is None:
            return self._flash.attend(query, key, value, spec)
        return self._blockwise.attend(query, key, value, spec)

    @functools.cached_property
    def _flash(self) -> flash.FlashAttention:
        return flash.FlashAttention(self._branches, self._device)

    @functools.cached_property
    def _blockwise(self) -> BlockwiseAttention:
        return BlockwiseAttention(self._branches)
