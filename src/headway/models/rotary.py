"""The rotary embedding in one kernel, where transformers' function takes five operations."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from headway.models.kernels.cpu.rowwise import Rowwise
from headway.models.patching import replace_forward

_FUNCTION = "apply_rotary_pos_emb"  # a global of the model's file, which its attention modules call


@torch.no_grad()
def fuse(model: nn.Module, undo: ExitStack, kernels: Rowwise) -> int:
    """Give our function to each attention module whose own is seen to match it, and return how many there are."""
    count = 0
    for module in model.modules():
        names = getattr(sys.modules.get(type(module).__module__), "__dict__", {})
        if type(module).__name__.endswith("Attention") and _FUNCTION in names and _is_standard(names[_FUNCTION]):
            ours = functools.partial(_apply, names[_FUNCTION], kernels)
            replace_forward(module, functools.partial(_forward, module.forward, names, ours), undo)
            count += 1
    return count


def _is_standard(own: Callable[..., Any]) -> bool:
    query, key = torch.arange(96.0).sin().view(2, 1, 2, 3, 8)
    cos, sin = torch.arange(48.0).cos().view(2, 1, 3, 8)
    expected = [x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin for x in (query, key)]
    try:
        return torch.allclose(torch.stack(own(query, key, cos, sin)), torch.stack(expected), atol=1e-6)
    except Exception:  # it takes other arguments, or other shapes
        return False


def _forward(
    forward: Callable[..., Any], names: dict[str, Any], ours: object, /, *arguments: Any, **options: Any
) -> Any:
    """The global is ours only during the call, since another model in this process may come from the same file."""
    own, names[_FUNCTION] = names[_FUNCTION], ours
    try:
        return forward(*arguments, **options)
    finally:
        names[_FUNCTION] = own


def _apply(own: Callable[..., Any], kernels: Rowwise, /, *arguments: Any, **options: Any) -> Any:
    if len(arguments) == 4 and not options:
        query, key, cos, sin = arguments
        if kernels.can_rotate(query, cos, sin) and kernels.can_rotate(key, cos, sin):
            return kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin)
    return own(*arguments, **options)
