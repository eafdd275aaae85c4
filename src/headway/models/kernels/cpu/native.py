"""decoding.c, built for this CPU and this model. C trusts the shapes that it is given, so they are checked here."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import torch
from torch import Tensor

from headway.models.attention import AttentionSpec, KeysValues, UnsupportedError
from headway.models.kernels import paged
from headway.runtime import waiting
from headway.runtime.process import programs
from headway.utils.text import summarize

_PANEL = 32  # outputs that decoding.c multiplies at once
_BUILD_SECONDS = 60.0
_FLAGS = ["-O3", "-march=native", "-fPIC", "-fopenmp"]


@dataclass(frozen=True, slots=True)
class Target:
    """The precision and the shape of attention that the kernels are compiled for."""

    dtype: torch.dtype
    width: int  # of a head
    repeats: int  # query heads for each key head

    def commands(self, library: Path) -> list[list[str]]:
        """Return the commands that compile and link the library.

        OpenMP is left unlinked, so that the kernels run on torch's threads and not on a second set.
        """
        source = resources.files("headway.models.kernels.cpu") / "decoding.c"
        compiled = library.with_suffix(".o")
        shape = [f"-DHALF={self.dtype == torch.bfloat16:d}", f"-DWIDTH={self.width:d}", f"-DREPEATS={self.repeats:d}"]
        return [
            ["gcc", *_FLAGS, *shape, "-c", str(source), "-o", str(compiled)],
            ["gcc", "-shared", str(compiled), "-o", str(library)],
        ]


def build(target: Target) -> Native:
    """Compile and load the kernels, in about a second. Raises UnsupportedError."""
    if target.width % 16:
        raise UnsupportedError(f"it needs a head width that is a multiple of 16, not {target.width}")
    with tempfile.TemporaryDirectory() as folder:  # no cache, which another machine with another CPU might read
        library = Path(folder) / "decoding.so"
        try:
            for command in target.commands(library):
                code, output = waiting.run(programs.run(command, what="the decoding kernels", seconds=_BUILD_SECONDS))
                if code:
                    raise OSError(output.strip().partition("\n")[0])
            return Native(target, library)
        except (OSError, waiting.OverdueError) as error:
            raise UnsupportedError(f"gcc did not build it ({summarize(error)})") from None


class Native:
    """The compiled kernels: attention for decoding and, on CPUs that it suits, a bfloat16 matrix product."""

    def __init__(self, target: Target, library: Path) -> None:
        self._target = target
        loaded = ctypes.CDLL(str(library))
        self._attend = loaded.attend
        self._multiply = getattr(loaded, "multiply", None)
        self._attend.argtypes = [*[ctypes.c_void_p] * 10, *[ctypes.c_int64] * 6, ctypes.c_float]
        if self._multiply:
            self._pack = loaded.pack
            self._pack.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3]
            self._multiply.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 4]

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
        if multiply is None or outputs % _PANEL or inputs % 2 or weight.dtype != torch.bfloat16:
            return None
        weight = weight.contiguous()
        packed = torch.empty_like(weight)
        self._pack(packed.data_ptr(), weight.data_ptr(), inputs // 2, outputs, torch.get_num_threads())
        offsets = torch.zeros(outputs) if bias is None else bias.float()

        def linear(x: Tensor) -> Tensor:
            if x.shape[-1] != inputs:
                raise ValueError(f"A layer with {inputs} inputs was given {x.shape[-1]}.")
            x = x.to(torch.bfloat16).contiguous()
            output = x.new_empty(*x.shape[:-1], outputs)
            pointers = output.data_ptr(), x.data_ptr(), packed.data_ptr(), offsets.data_ptr()
            multiply(*pointers, x.numel() // inputs, inputs // 2, outputs, torch.get_num_threads())
            return output

        return linear
