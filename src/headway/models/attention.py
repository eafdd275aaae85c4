"""headway's attention, plugged into transformers' AttentionInterface.

The model runs unchanged on a row of tokens. A Layout, passed down as a keyword, says which token may see which.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

NAME = "headway"
KEYWORD = "headway_layout"

KeysValues = tuple[Tensor, Tensor]


class UnsupportedError(Exception):
    """A part of the fast path does not work for this model or device. The message completes "because"."""


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """How one layer attends."""

    scale: float  # multiplies the scores
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None

    def capped(self, scores: Tensor) -> Tensor:
        """Return the scores after the soft cap, if there is one."""
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores


class Layout(Protocol):
    """Says which token of a pass may see which, by computing each layer's attention."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Map [batch, heads, time, width] inputs to [batch, time, heads, width]."""


class LayerCounter:
    """Numbers the attention modules of one pass in the order of their calls, which is how the KV cache knows them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._calls = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        self._calls += 1
        return self._layout.attend(self._calls - 1, query, key, value, spec)


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls for each attention layer. Raises UnsupportedError for what a Layout cannot do."""
    layers: LayerCounter | None = options.get(KEYWORD)
    if layers is None:
        raise UnsupportedError("the model does not pass keyword arguments down to its attention")
    extras = [name for name, option in options.items() if isinstance(option, Tensor) and name != "position_ids"]
    if extras or attention_mask is not None:
        if "s_aux" in extras:
            what = "attention sinks"
        elif extras:
            what = ", ".join(extras)
        else:
            what = "a mask of its own"
        raise UnsupportedError(f"the model's attention uses {what}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    spec = AttentionSpec(scale, options.get("sliding_window"), options.get("softcap"))
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    return layers.attend(query.to(dtype), key.to(dtype), value.to(dtype), spec), None


AttentionInterface.register(NAME, _attention)
