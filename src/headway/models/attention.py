"""Attention in which a group's replies share one copy of their prompt, through transformers' AttentionInterface.

The model runs unchanged on a row of tokens. A Layout, passed down as a keyword, says which token may see which.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from headway.core.progress import tick

NAME = "headway"
KEYWORD = "headway_layout"
BLOCK = 192  # queries in one call with explicit scores
SMALL = 1 << 19  # queries × keys up to which, in half precision on a CPU, two plain products beat the fused kernel
_LARGEST_MASK = 1 << 22

Pair = tuple[Tensor, Tensor]  # keys and values


class UnsupportedError(Exception):
    """The model's attention does something that the shared-prompt layouts do not."""


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None

    def capped(self, scores: Tensor) -> Tensor:
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec) -> Tensor:
        """Map [batch, heads, time, width] inputs to [batch, time, heads, width]."""


class Kernels:
    """Attention for a stretch of queries, as suits its size and device. All are [1, heads, time, width]."""

    def __init__(self) -> None:
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}  # shared by all layers

    def causal(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec) -> Tensor:
        """Attend from queries that are the last positions of the keys."""
        count, length = query.shape[2], key.shape[2]
        window = rule.window if rule.window and rule.window < length else None
        on_cpu = query.device.type == "cpu"
        if _plain_is_faster(query, length):
            return self._in_blocks(query, key, value, rule, recompute=False)
        if window or rule.softcap or (on_cpu and count < length and count * length > _LARGEST_MASK):
            return self._in_blocks(query, key, value, rule, recompute=True)
        if count == length:
            return _fused(query, key, value, rule, None)
        mask = self._mask(query, length, None) if on_cpu else causal_lower_right(count, length)
        return _fused(query, key, value, rule, mask)

    def masked(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec, mask: Tensor) -> Tensor:
        explicit = rule.softcap or _plain_is_faster(query, key.shape[2])
        return (_explicit if explicit else _fused)(query, key, value, rule, mask)

    def _in_blocks(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec, *, recompute: bool) -> Tensor:
        """A block skips the keys after it. Where scores are large, recomputing them keeps memory linear."""

        def attend(block: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return _explicit(
                block, keys, values, rule, self._mask(block, keys.shape[2], rule.window, keep=not recompute)
            )

        if query.shape[2] <= BLOCK and not recompute:
            return attend(query, key, value)
        outputs, end = [], key.shape[2] - query.shape[2]
        for block in query.chunk(-(-query.shape[2] // BLOCK), dim=2):
            start = max(0, end + 1 - rule.window) if rule.window else 0
            end += block.shape[2]
            inputs = block, key[:, :, start:end], value[:, :, start:end]
            if recompute:
                outputs.append(checkpoint(attend, *inputs, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(attend(*inputs))
            tick()
        return torch.cat(outputs, dim=2)

    def _mask(self, query: Tensor, length: int, window: int | None, *, keep: bool = True) -> Tensor:
        count = query.shape[2]
        if (mask := self._masks.get((count, length, window))) is None:
            positions = torch.arange(length, device=query.device)
            mask = additive(visible(positions[length - count :, None] - positions, window), query.dtype)
            if keep or count * length <= SMALL:  # all the blocks' masks together would be square
                self._masks[count, length, window] = mask
        return mask


def _plain_is_faster(query: Tensor, length: int) -> bool:
    return query.device.type == "cpu" and query.dtype != torch.float32 and query.shape[2] * length <= SMALL


def _explicit(query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec, mask: Tensor) -> Tensor:
    (_, heads, count, width), (_, key_heads, length, _) = query.shape, key.shape
    scores = rule.capped((query * rule.scale).reshape(1, key_heads, -1, width) @ key.mT)
    scores.detach().view(heads, count, length).add_(mask)  # a constant term leaves the gradient as it is
    return (scores.softmax(-1).to(value.dtype) @ value).view(1, heads, count, -1)


def _fused(query: Tensor, key: Tensor, value: Tensor, rule: AttentionSpec, mask: Tensor | None) -> Tensor:
    if not (on_cpu := query.device.type == "cpu"):  # the memory-efficient CUDA kernel wants a key head for each
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=on_cpu
    )


def visible(distance: Tensor, window: int | None) -> Tensor:
    """Return whether a query may see a key that lies this many positions before it."""
    return (distance >= 0) & (distance < window) if window else distance >= 0


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(allowed.shape, dtype=dtype, device=allowed.device).masked_fill_(~allowed, -torch.inf)


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    layout: Layout | None = options.get(KEYWORD)
    if layout is None:
        raise UnsupportedError("it does not pass keyword arguments down to its attention")
    extras = [name for name, option in options.items() if isinstance(option, Tensor) and name != "position_ids"]
    if extras or attention_mask is not None:
        what = "attention sinks" if "s_aux" in extras else ", ".join(extras) or "a mask of its own"
        raise UnsupportedError(f"its attention uses {what}")
    rule = AttentionSpec(
        options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window"), options.get("softcap")
    )
    return layout.attend(query.to(value.dtype), key.to(value.dtype), value, rule), None


AttentionInterface.register(NAME, _attention)
