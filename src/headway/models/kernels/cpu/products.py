"""products.c. C trusts the shapes that it is given, so they are checked here."""

from __future__ import annotations

import ctypes
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from headway.models import adapters
from headway.models.adapters import LowRank
from headway.models.kernels.cpu import building

_PANEL = 16


class _Term(ctypes.Structure):
    """products.c's `term`."""

    _fields_: ClassVar = [("tensors", ctypes.c_void_p * 2), ("sizes", ctypes.c_int64 * 3)]


class Products:
    """Matrix products in one dtype. What the kernel cannot do goes to torch, as does bfloat16 with AMX."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._multiply = building.function(library, "multiply", 3, 3) if hasattr(library, "multiply") else None
        self._library = library
        self._dtype = dtype
        self._per_word = 4 // dtype.itemsize

    def matmul(self, x: Tensor, weight: Tensor, plus: LowRank | None = None) -> Tensor:
        """Do as `adapters.matmul` does, with no gradient. x: [rows, inputs]. The weight may be a transposed view."""
        if not (self._multiply and self._fits(x, weight)):
            return adapters.matmul(x, weight, plus)
        rows, outputs = len(x), weight.shape[1]
        pairs = [(self._in_words(x), weight)]
        if plus:
            same_shape = (len(plus.left), plus.right.shape[1]) == (rows, outputs)
            if not (same_shape and self._fits(plus.left, plus.right) and len(plus.right) <= self._limit("most_rank")):
                return self.matmul(x, weight).addmm_(plus.left, plus.right, alpha=plus.scale)
            pairs.append((self._in_words(plus.left if plus.scale == 1 else plus.left * plus.scale), plus.right))
        terms = (_Term * 2)(*(_Term((a.data_ptr(), b.data_ptr()), (*b.stride(), len(b))) for a, b in pairs))
        output = x.new_empty(rows, outputs)
        rounds_partial_sums = x.dtype != torch.float32 and len(weight) > self._limit("inputs_in_registers")
        partial = torch.empty(rows, outputs, dtype=torch.float32) if rounds_partial_sums else output
        self._multiply(output.data_ptr(), partial.data_ptr(), terms, rows, outputs, torch.get_num_threads())
        return output

    def _limit(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._library, name).value

    def _fits(self, x: Tensor, weight: Tensor) -> bool:
        (inputs, outputs), (down, across) = weight.shape, weight.stride()
        can_pack = across == 1 or (down == 1 and inputs % self._per_word == across % self._per_word == 0)
        fits = x.shape[1:] == (inputs,) and inputs > 0 and outputs % _PANEL == 0
        return can_pack and fits and x.dtype == weight.dtype == self._dtype

    def _in_words(self, x: Tensor) -> Tensor:
        return (F.pad(x, (0, 1)) if x.shape[1] % self._per_word else x).contiguous()
