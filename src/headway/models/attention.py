"""headway's attention, plugged into transformers' AttentionInterface.

The model runs unchanged on a row of tokens. A Layout, passed down as a keyword, says which token may see which.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

NAME = "headway"
KEYWORD = "headway_layout"
_UNDERSTOOD = ("position_ids", "s_aux")  # of the tensors that a model may pass to its attention

KeysValues = tuple[Tensor, Tensor]
State = dict[tuple[str, int], Tensor]  # what a recurrent layer remembers, each [rows, ...]; empty at the start
# A recurrent layer: from [rows, time, width] and a state, which it may overwrite, to that shape and the new state.
Mixer = Callable[[Tensor, State], tuple[Tensor, State]]


class UnsupportedError(Exception):
    """A part of the fast path does not work for this model or device. The message completes "because"."""


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """How one layer attends."""

    scale: float  # multiplies the scores
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    sinks: Tensor | None = field(default=None, compare=False)  # [heads]: a score that takes weight, and adds no value

    @property
    def is_plain_softmax(self) -> bool:
        return not self.softcap and self.sinks is None

    def weights(self, scores: Tensor) -> Tensor:
        """Return the softmax of float32 scores, [..., heads, queries, keys]."""
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def capped(self, scores: Tensor) -> Tensor:
        """Return the scores after the soft cap, if there is one."""
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores


class Layout(Protocol):
    """Says which token of a pass may see which, by computing each layer that looks at other tokens."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Map [batch, heads, time, width] inputs to [batch, time, heads, width]."""

    def mix(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Run a recurrent layer on [batch, time, width]. These are numbered apart from the attention layers."""


class LayerCounter:
    """Numbers the attention modules of one pass in the order of their calls, which is how the KV cache knows them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._calls = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        self._calls += 1
        return self.layout.attend(self._calls - 1, query, key, value, spec)


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls for each attention layer. Raises UnsupportedError for what a Layout cannot do."""
    layers: LayerCounter | None = options.get(KEYWORD)
    if layers is None:
        raise UnsupportedError("the model does not pass keyword arguments down to its attention")
    extras = [name for name, option in options.items() if isinstance(option, Tensor) and name not in _UNDERSTOOD]
    if extras or attention_mask is not None:
        raise UnsupportedError(f"the model's attention uses {', '.join(extras) or 'a mask of its own'}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    spec = AttentionSpec(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    return layers.attend(query.to(dtype), key.to(dtype), value.to(dtype), spec), None


AttentionInterface.register(NAME, _attention)
