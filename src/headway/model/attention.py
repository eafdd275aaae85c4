"""Attention in which a group's replies share one copy of their prompt, through transformers' AttentionInterface.

The model runs unchanged on a row of tokens. A Layout, passed down as a keyword, says which token may see which.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from headway.core.progress import tick
from headway.model.team import Team

NAME = "headway"
KEYWORD = "headway_layout"
_QUERY_BLOCK = 256
_LARGEST_MASK = 1 << 22
_SMALL = 1 << 19  # queries × keys up to which, in half precision on a CPU, two plain products beat the fused kernel


# Given a layer, a family and its prompt's keys and values: cache them, and return them after any that came before.
Keep = Callable[[int, int, Tensor, Tensor], tuple[Tensor, Tensor]]


class UnsupportedError(Exception):
    """The model's attention does something that the shared-prompt layouts do not."""


@dataclass(frozen=True, slots=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = (query * self.scale) @ key.transpose(-1, -2)
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """Map [batch, heads, time, width] inputs to [batch, time, heads, width]."""


class Packed:
    """One row holding families: a prompt, then its replies, each of which sees the prompt and itself.

    Each piece is its own attention call, so no square mask exists and no work is spent between replies.
    """

    def __init__(self, families: list[list[int]], keep: Keep | None = None) -> None:
        """families: the lengths of each prompt and its replies."""
        self._families, self._keep = families, keep
        self._sizes = [size for family in families for size in family]
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}  # shared by all layers
        self.rules: list[Rule] = []  # one for each call so far

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        self.rules.append(rule)
        pieces = zip(*(tensor.split(self._sizes, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = []
        for number, family in enumerate(self._families):
            q, prompt_keys, prompt_values = next(pieces)
            if self._keep:
                prompt_keys, prompt_values = self._keep(len(self.rules) - 1, number, prompt_keys, prompt_values)
            outputs.append(self._causal(q, prompt_keys, prompt_values, rule))
            for q, k, v in (next(pieces) for _ in family[1:]):
                if q.shape[2]:
                    keys, values = torch.cat([prompt_keys, k], dim=2), torch.cat([prompt_values, v], dim=2)
                    outputs.append(self._causal(q, keys, values, rule))
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """Attend from queries that are the last positions of the keys."""
        count, length = query.shape[2], key.shape[2]
        window = rule.window if rule.window and rule.window < length else None
        on_cpu = query.device.type == "cpu"
        if on_cpu and query.dtype != torch.float32 and count * length <= _SMALL:
            return self._explicit(query, key, value, rule)
        if window or rule.softcap or (on_cpu and count < length and count * length > _LARGEST_MASK):
            return self._in_blocks(query, key, value, rule)
        if not on_cpu:  # the memory-efficient CUDA kernel wants as many key heads as query heads
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        if count == length:
            return F.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=rule.scale, enable_gqa=on_cpu
            )
        mask = self._mask(query, length, None) if on_cpu else causal_lower_right(count, length)
        return F.scaled_dot_product_attention(query, key, value, mask, scale=rule.scale, enable_gqa=on_cpu)

    def _in_blocks(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """Where no kernel can do without explicit scores or a large mask, recomputing by blocks keeps memory linear."""
        outputs, end = [], key.shape[2] - query.shape[2]
        for block in query.split(_QUERY_BLOCK, dim=2):
            start = max(0, end + 1 - rule.window) if rule.window else 0
            end += block.shape[2]
            inputs = block, key[:, :, start:end], value[:, :, start:end], rule
            outputs.append(checkpoint(self._explicit, *inputs, use_reentrant=False, preserve_rng_state=False))
            tick()
        return torch.cat(outputs, dim=2)

    def _explicit(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        (_, heads, count, width), (_, key_heads, length, _) = query.shape, key.shape
        scores = rule.scores(query.reshape(1, key_heads, -1, width), key).view(1, heads, count, length)
        weights = (scores + self._mask(query, length, rule.window)).softmax(-1).to(value.dtype)
        return (weights.view(1, key_heads, -1, length) @ value).view(1, heads, count, -1)

    def _mask(self, query: Tensor, length: int, window: int | None) -> Tensor:
        count = query.shape[2]
        if (mask := self._masks.get((count, length, window))) is None:
            positions = torch.arange(length, device=query.device)
            mask = additive(visible(positions[length - count :, None] - positions, window), query.dtype)
            if count * length <= _SMALL or count != _QUERY_BLOCK:  # all the blocks' masks together would be square
                self._masks[count, length, window] = mask
        return mask


class Split(Packed):
    """A packed row, of which each learner holds an equal stretch. Only keys and values are exchanged."""

    def __init__(self, families: list[list[int]], team: Team) -> None:
        """The row's length must be a multiple of the team's size."""
        super().__init__(families)
        self._team = team

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        key, value = (self._team.concatenate(tensor, 2) for tensor in (key, value))
        low = self._team.rank * query.shape[2]
        outputs, start = [], 0
        for family in self._families:
            prompt = slice(start, start + family[0])
            for number, size in enumerate(family):
                first, end = max(start, low), min(start + size, low + query.shape[2])
                if first < end:
                    seen = [prompt] * bool(number) + [slice(start, end)]
                    keys, values = (torch.cat([tensor[:, :, at] for at in seen], dim=2) for tensor in (key, value))
                    outputs.append(self._causal(query[:, :, first - low : end - low], keys, values, rule))
                start += size
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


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
    rule = Rule(
        options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window"), options.get("softcap")
    )
    return layout.attend(query.to(value.dtype), key.to(value.dtype), value, rule), None


AttentionInterface.register(NAME, _attention)
