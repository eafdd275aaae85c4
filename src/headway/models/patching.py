"""Replace a module's `forward`, in a way that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


def replace_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    """Give the module this `forward`. Closing `undo` brings back the one that it had."""
    if earlier := vars(module).get("forward"):
        undo.callback(setattr, module, "forward", earlier)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward
