"""The gated MLP of Llama and its like, with the activation and the product in one kernel."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headway.models.kernels.cpu.rowwise import Rowwise
from headway.models.patching import replace_forward

_LAYERS = ("gate_proj", "up_proj", "down_proj")


@torch.no_grad()
def fuse(model: nn.Module, undo: ExitStack, kernels: Rowwise) -> int:
    """Replace each MLP that is seen to compute down(silu(gate(x)) * up(x)), and return how many were replaced."""
    mlps = [module for module in model.modules() if _is_standard(module)]
    for mlp in mlps:
        replace_forward(mlp, functools.partial(_forward, mlp, mlp.forward, kernels), undo)
    return len(mlps)


def _is_standard(module: Any) -> bool:
    """Try the module with stand-ins for its layers. The probe is wide enough to show a clamp."""
    if not all(isinstance(getattr(module, name, None), nn.Module) for name in _LAYERS):
        return False
    x = torch.arange(-8.0, 8.0).pow(3).div(5)[None, None]
    stand_ins = (lambda x: x + 1), (lambda x: 2 - x), (lambda x: 3 + x)
    with ExitStack() as undo:
        for name, stand_in in zip(_LAYERS, stand_ins, strict=True):
            replace_forward(getattr(module, name), stand_in, undo)
        try:
            return torch.allclose(module.forward(x), 3 + F.silu(x + 1) * (2 - x))
        except Exception:  # it takes other arguments, or has other layers too
            return False


def _forward(mlp: Any, own: Any, kernels: Rowwise, *arguments: Any, **options: Any) -> Any:
    if len(arguments) != 1 or options:
        return own(*arguments, **options)
    gate: Tensor = mlp.gate_proj(*arguments)
    up: Tensor = mlp.up_proj(*arguments)
    return mlp.down_proj(kernels.swiglu(gate, up) if kernels.can_swiglu(gate, up) else F.silu(gate) * up)
