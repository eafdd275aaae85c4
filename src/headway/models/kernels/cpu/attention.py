"""attention.c. C trusts the shapes that it is given, so they are checked here."""

from __future__ import annotations

import ctypes
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headway.models.attention import AttentionSpec
from headway.models.prefix_tree import Branch

_PANEL = 16
_WIDEST_HEAD = 1024  # its rows are on the stack


class Visibility(NamedTuple):
    """Which keys each query sees. In a tree laid out depth first, those that see a key lie in one stretch after it."""

    places: Tensor  # [queries]: where each lies among the keys
    ends: Tensor  # [keys, padded to whole panels]: where that stretch ends
    panel_ends: Tensor  # the largest in each panel

    @classmethod
    def of(cls, branches: list[Branch]) -> Visibility | None:
        """Return None unless the branches lie depth first."""
        places = np.concatenate([np.arange(branch.own.start, branch.own.stop) for branch in branches])
        ends = np.zeros(-(-(places.max() + 1) // _PANEL) * _PANEL, np.int32)
        pairs = 0
        for branch in branches:
            count = len(branch.own)
            pairs += count * sum(map(len, branch.past)) + count * (count + 1) // 2
            for span in (*branch.past, branch.own) if count else ():
                ends[span.start : span.stop] = branch.own.stop
        seen_by = np.searchsorted(places, ends) - np.searchsorted(places, np.arange(len(ends)))
        if (np.diff(places) <= 0).any() or seen_by.clip(0).sum() != pairs:
            return None
        return cls(*map(torch.from_numpy, (places.astype(np.int32), ends, ends.reshape(-1, _PANEL).max(1))))


class _Arguments(ctypes.Structure):
    """attention.c's `attention`."""

    _fields_: ClassVar = [("tensors", ctypes.c_void_p * 10), ("sizes", ctypes.c_int64 * 6), ("scale", ctypes.c_float)]


class TreeAttention:
    """Attention over a prefix tree, in one dtype."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype

    def can_attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
        width = query.shape[3]
        fits = key.shape == value.shape and key.shape[3] == width <= _WIDEST_HEAD and width % _PANEL == 0
        is_full = not spec.window or spec.window >= key.shape[2]
        return fits and is_full and spec.is_plain_softmax and query.dtype == self._dtype

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, seen: Visibility) -> Tensor:
        """Map [1, heads, time, width] inputs to [1, time, heads, width]."""
        if query.shape[2] != len(seen.places) or query.shape[1] % key.shape[1]:
            raise ValueError(f"Queries of {tuple(query.shape)} do not fit their branches or their keys.")
        padding = (0, 0, 0, len(seen.ends) - key.shape[2])  # or else it cuts off keys that come after every query
        inputs = query[0].transpose(0, 1), F.pad(key[0], padding), F.pad(value[0], padding)
        output: Tensor = _Attention.apply(*inputs, seen, spec.scale, self._library)  # type: ignore[no-untyped-call]
        return output[None]


class _Attention(torch.autograd.Function):
    """query: [queries, heads, width]. keys, values: [key heads, length, width]. No scores are kept."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, keys: Tensor, values: Tensor, seen: Visibility, scale: float, library: ctypes.CDLL
    ) -> Tensor:
        query = query.contiguous()
        output = torch.empty_like(query)
        log_totals = torch.empty(query.shape[1], len(query), dtype=torch.float32)
        wide_keys, wide_values = _widened(keys), _widened(values)
        in_panels = _in_panels(wide_keys)
        _call(library.attend, [query, wide_keys, wide_values, in_panels, in_panels, *seen, output, log_totals], scale)
        ctx.save_for_backward(query, keys, values, output, log_totals)
        ctx.rest = seen, scale, library
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, log_totals = ctx.saved_tensors
        seen, scale, library = ctx.rest
        keys, values = _widened(keys), _widened(values)
        grad_query = torch.empty_like(query)
        by_head = keys.new_empty(2, len(keys), query.shape[1] // len(keys), *keys.shape[1:])
        tensors = [query, keys, values, _in_panels(keys), _in_panels(values), *seen, output, log_totals]
        _call(library.attend_backward, tensors, scale, grad_output.contiguous(), grad_query, *by_head)
        return grad_query, *by_head.sum(2), None, None, None


def _widened(keys: Tensor) -> Tensor:
    return keys.float().contiguous()


def _in_panels(keys: Tensor) -> Tensor:
    return keys.view(len(keys), -1, _PANEL, keys.shape[2]).mT.contiguous()


def _call(function: Any, tensors: list[Tensor], scale: float, *more: Tensor) -> None:
    (queries, heads, _), keys = tensors[0].shape, tensors[1]
    sizes = queries, heads, *keys.shape, torch.get_num_threads()
    arguments = _Arguments(tuple(tensor.data_ptr() for tensor in tensors), sizes, scale)
    function(ctypes.byref(arguments), *(ctypes.c_void_p(tensor.data_ptr()) for tensor in more))
