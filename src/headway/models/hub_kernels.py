"""Keep libraries from downloading kernels and running them.

On a GPU, transformers swaps a model's layers for kernels from the hub by default. Those for inference have no backward
pass, so part of the gradient would be lost without a word. A user who wants them sets USE_HUB_KERNELS=YES.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from headway.model_ref import no_hub_kernels


def switch_off() -> None:
    """Turn hub kernels off in this process. Workers also start with this set: older transformers read it on import."""
    os.environ.update(no_hub_kernels())


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Hide the `kernels` package. bitsandbytes asks it for a kernel on import, and PEFT imports bitsandbytes."""
    real = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if real:
            sys.modules["kernels"] = real
