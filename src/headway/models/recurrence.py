"""Run a hybrid model's recurrent layers from a given state: gated DeltaNet, Mamba2 and short convolutions.

Such a layer, a mixer, reads its input in order, so it cannot be given a prefix tree's row as it is. The pass's Layout
cuts the row into sequences instead, and calls transformers' own layer on those.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headway.models.attention import KEYWORD, LayerCounter, State

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


class Mixers:
    """Sends a model's mixers through the Layout of the pass. A pass with no Layout runs them as they are."""

    def __init__(self, blocks: nn.ModuleList) -> None:
        self.modules: list[nn.Module] = []
        self._pass: LayerCounter | None = None
        for block in blocks:
            before = len(self.modules)
            for module in block.modules():
                if cache_argument := _cache_argument(module):
                    run = functools.partial(_run_from_state, module.forward, cache_argument)
                    module.forward = functools.partial(self._forward, len(self.modules), module.forward, run)
                    self.modules.append(module)
            if len(self.modules) > before:
                block.forward = functools.partial(self._enter_block, block.forward)

    def __len__(self) -> int:
        return len(self.modules)

    def _enter_block(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Note the block's pass, which it may not hand on. Activation checkpointing runs this again, much later."""
        self._pass = options.get(KEYWORD)
        try:
            return forward(*arguments, **options)
        finally:
            self._pass = None

    def _forward(
        self, layer: int, own: Callable[..., Any], run: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        if self._pass is None:
            return own(*arguments, **options)
        hidden = arguments[0] if arguments else options["hidden_states"]
        return self._pass.layout.mix(layer, run, hidden)


def _cache_argument(module: nn.Module) -> str | None:
    """Return the name under which a mixer takes its cache, or None if the module is no mixer."""
    if not any(isinstance(child, nn.Conv1d) for child in module.children()):
        return None
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), None)


def _run_from_state(
    forward: Callable[..., Tensor], cache_argument: str, hidden: Tensor, state: State
) -> tuple[Tensor, State]:
    """The `Mixer` for one layer."""
    cache = _StateCache(state)
    output = forward(hidden, **{cache_argument: cache})
    return output, cache.state()


class _StateCache:
    """Stands in for transformers' Cache during one call of one mixer.

    The real one copies each new state into a buffer, which would stop the gradient. This one keeps the tensor itself.
    """

    record_past = False

    def __init__(self, state: State) -> None:
        self._started = bool(state)
        self.conv_states = {index: tensor for (kind, index), tensor in state.items() if kind == "conv"}
        self.recurrent_states = {index: tensor for (kind, index), tensor in state.items() if kind == "recurrent"}

    def state(self) -> State:
        conv = {("conv", index): tensor for index, tensor in self.conv_states.items()}
        return conv | {("recurrent", index): tensor for index, tensor in self.recurrent_states.items()}

    @property
    def layers(self) -> _StateCache:
        return self

    def __getitem__(self, layer_idx: int) -> _StateCache:
        return self

    def has_previous_state(self, layer_idx: int = 0, state_idx: int = 0) -> bool:
        return self._started

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.conv_states.get(state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_states.get(state_idx)

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Return the convolution's inputs, [rows, channels, time], after the earlier ones that it still reaches."""
        if state_idx in self.conv_states:
            inputs = torch.cat([self.conv_states[state_idx], inputs], dim=-1)
        last = inputs[..., -conv_kernel_size:]
        self.conv_states[state_idx] = F.pad(last, (conv_kernel_size - last.shape[-1], 0))
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.recurrent_states[state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int = 0) -> None:
        """Nobody asks this cache for its length."""
