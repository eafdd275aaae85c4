"""decoding.c, built for this CPU and this model. C trusts the shapes that it is given, so they are checked here."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.models.attention import AttentionSpec, KeysValues, UnsupportedError
from headway.models.kernels import paged
from headway.models.kernels.cpu import building

_PANEL = 32  # the most outputs that decoding.c multiplies at once


@dataclass(frozen=True, slots=True)
class Target:
    """The precision and the shape of attention that the kernels are compiled for."""

    dtype: torch.dtype
    width: int  # of a head
    repeats: int  # query heads for each key head


def build(target: Target) -> Native:
    """Compile and load the kernels, in about a second. Raises UnsupportedError."""
    if target.width % 16:
        raise UnsupportedError(f"it needs a head width that is a multiple of 16, not {target.width}")
    half = target.dtype == torch.bfloat16
    return Native(target, building.library("decoding", HALF=half, WIDTH=target.width, REPEATS=target.repeats))


class Native:
    """The compiled kernels: attention for decoding and, on CPUs that it suits, a matrix product."""

    def __init__(self, target: Target, loaded: ctypes.CDLL) -> None:
        self._target = target
        self._attend = building.function(loaded, "attend", 10, 6, 1)
        self._multiply = building.function(loaded, "multiply", 4, 4) if hasattr(loaded, "multiply") else None
        if self._multiply:
            self._pack = building.function(loaded, "pack", 2, 3)

    def attend(
        self, query: Tensor, new: KeysValues, cache: KeysValues, batch: paged.PagedBatch, spec: AttentionSpec
    ) -> Tensor:
        """The DecodeKernel for CPUs. A kind of layer that it was not built for goes to the one in plain torch."""
        target = self._target
        rows, heads, width = new[0].shape
        fits = width == new[1].shape[2] == target.width and query.shape == (rows, heads * target.repeats, width)
        same_dtype = query.dtype == cache[0].dtype == target.dtype
        if not (spec.is_plain_softmax and fits and same_dtype):
            return paged.attend(query, new, cache, batch, spec)
        output = query.new_empty(query.shape)
        places = batch.page_table, batch.lengths, batch.write_pages, batch.write_offsets
        tensors = [tensor.contiguous() for tensor in (output, query, *new, *cache, *places)]
        page_size = cache[0].shape[2]
        table_width = batch.page_table.shape[1]
        sizes = rows, heads, page_size, table_width, spec.window or 0, torch.get_num_threads()
        self._attend(*(tensor.data_ptr() for tensor in tensors), *sizes, spec.scale)
        return output

    def product(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """Return a linear layer with a packed copy of this weight, [outputs, inputs], if there is a kernel for it."""
        outputs, inputs = weight.shape
        multiply = self._multiply
        dtype = self._target.dtype
        words, odd = divmod(inputs * dtype.itemsize, 4)
        if multiply is None or outputs % _PANEL or odd or weight.dtype != dtype:
            return None
        weight = weight.contiguous()
        packed = torch.empty_like(weight)
        self._pack(packed.data_ptr(), weight.data_ptr(), words, outputs, torch.get_num_threads())
        offsets = torch.zeros(outputs) if bias is None else bias.float()

        def linear(x: Tensor) -> Tensor:
            if x.shape[-1] != inputs:
                raise ValueError(f"A layer with {inputs} inputs was given {x.shape[-1]}.")
            x = x.to(dtype).contiguous()
            output = x.new_empty(*x.shape[:-1], outputs)
            pointers = output.data_ptr(), x.data_ptr(), packed.data_ptr(), offsets.data_ptr()
            multiply(*pointers, x.numel() // inputs, words, outputs, torch.get_num_threads())
            return output

        return linear
