"""The layout of a row of many tokens, for learning and for prefill."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headway.models.attention import AttentionSpec, KeysValues, Mixer, State
from headway.models.kernels.blockwise import BlockwiseAttention, TwoWayAttention
from headway.models.kernels.cpu.attention import TreeAttention, Visibility
from headway.models.kernels.cuda import flash
from headway.models.prefix_tree import Branch, places_in_row
from headway.models.state_forks import StateForks

# Given a layer's number and the row's keys and values, [1, heads, time, width], return all that the branches index.
KeySource = Callable[[int, Tensor, Tensor], KeysValues]


@dataclass(frozen=True, slots=True, kw_only=True)
class Memory:
    """What a pass takes from earlier passes, and leaves for later ones. Tokens are numbered as the branches do it."""

    keys: KeySource | None = None  # may cache the row's keys, or add earlier ones
    # A hybrid model's states, in a list by layer.
    states_before: Mapping[int, Sequence[State]] = field(default_factory=dict)  # after the last token not in the row
    states_after: Mapping[int, list[State]] = field(default_factory=dict)  # the pass fills these lists


@dataclass(frozen=True, slots=True)
class TwoWay:
    """Stretches of a row whose tokens also attend to the later ones of the same stretch, as in Gemma's pictures."""

    stretches: list[Branch]
    in_full_layers: bool  # or else only in those with a sliding window


class TreeLayout:
    """A row of branches. Each attends to itself and its past, so no [time, time] mask is built."""

    def __init__(
        self,
        branches: list[Branch],
        device: torch.device,
        memory: Memory,
        two_way: TwoWay | None,
        *,
        use_flash: bool,
        kernels: TreeAttention | None = None,
    ) -> None:
        """The row holds the branches' own tokens, in order."""
        self._branches = branches
        self._device = device
        self._memory = memory
        self._two_way = two_way
        self._use_flash = use_flash
        self._kernels = kernels

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Map [1, heads, time, width] inputs to [1, time, heads, width], by flash attention where that can serve."""
        if self._memory.keys:
            key, value = self._memory.keys(layer, key, value)
        if self._use_flash and flash.obstacle(query.dtype, key.shape[-1], value.shape[-1], spec) is None:
            output = self._flash.attend(query, key, value, spec)
        elif self._kernels and self._kernels.can_attend(query, key, value, spec) and self._visibility:
            output = self._kernels.attend(query, key, value, spec, self._visibility)
        else:
            output = self._blockwise.attend(query, key, value, spec)
        if self._two_way and self._two_way.stretches and (spec.window or self._two_way.in_full_layers):
            return self._both_ways.replace(output, query, key, value, spec)
        return output

    def mix(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        before = {token: states[layer] for token, states in self._memory.states_before.items()}
        output, after = self._forks.run(mixer, hidden, before)
        for token, states in self._memory.states_after.items():
            states.append(after[token])
        return output

    @functools.cached_property
    def _flash(self) -> flash.FlashAttention:
        return flash.FlashAttention(self._branches, self._device)

    @functools.cached_property
    def _visibility(self) -> Visibility | None:
        return Visibility.of(self._branches)

    @functools.cached_property
    def _blockwise(self) -> BlockwiseAttention:
        return BlockwiseAttention(self._branches)

    @functools.cached_property
    def _both_ways(self) -> TwoWayAttention:
        assert self._two_way
        return TwoWayAttention(self._two_way.stretches, places_in_row(self._branches), self._device)

    @functools.cached_property
    def _forks(self) -> StateForks:
        return StateForks(self._branches, self._device, self._memory.states_after.keys())
