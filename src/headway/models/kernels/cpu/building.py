"""Compile a file of kernels for this CPU, and load it."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable
from importlib import resources

from headway.models.attention import UnsupportedError
from headway.runtime import waiting
from headway.runtime.process import programs
from headway.utils.text import summarize

_SECONDS = 60.0
FLAGS = ["-O3", "-march=native", "-fPIC", "-fopenmp"]


def library(name: str, **macros: int) -> ctypes.CDLL:
    """Build `name`.c, in a few seconds. Raises UnsupportedError.

    OpenMP is left unlinked, so that the kernels run on torch's threads and not on a second set.
    """
    source = resources.files(__package__) / f"{name}.c"
    defined = [f"-D{macro}={value:d}" for macro, value in macros.items()]
    with tempfile.TemporaryDirectory() as folder:  # no cache, which another machine with another CPU might read
        compiled, linked = f"{folder}/{name}.o", f"{folder}/{name}.so"
        try:
            for command in (
                ["gcc", *FLAGS, *defined, "-c", str(source), "-o", compiled],
                ["gcc", "-shared", compiled, "-lm", "-o", linked],
            ):
                code, output = waiting.run(programs.run(command, what=f"the {name} kernels", seconds=_SECONDS))
                if code:
                    raise OSError(output.strip().partition("\n")[0])
            return ctypes.CDLL(linked)
        except (OSError, waiting.OverdueError) as error:
            raise UnsupportedError(f"gcc did not build it ({summarize(error)})") from None


def function(built: ctypes.CDLL, name: str, pointers: int, integers: int, floats: int = 0) -> Callable[..., None]:
    """Return a kernel that takes so many pointers, then int64s, then floats."""
    kernel = built[name]
    kernel.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
    kernel.restype = None
    return kernel
