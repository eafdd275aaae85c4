"""An RMS norm in place of the model's own, which makes eight passes and keeps two float32 copies of its input."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.no_grad()
def fuse(model: nn.Module) -> None:
    """Change only the norms that are seen to give the same, on input small enough to show a different epsilon."""
    for module in model.modules():
        weight = getattr(module, "weight", None)
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.ndim == 1 and epsilon:
            probe = (torch.arange(len(weight)).sin() + 0.5) * torch.tensor([[1], [epsilon**0.5]])
            probe, fused = probe.to(weight)[None], functools.partial(_forward, module, module.forward, epsilon)
            try:
                same = torch.allclose(fused(probe), module(probe), rtol=4 * torch.finfo(weight.dtype).eps, atol=1e-6)
            except (TypeError, RuntimeError):  # it takes other arguments, or another shape
                same = False
            if same:
                module.forward = fused


def _forward(module: Any, own: Callable[..., Tensor], epsilon: float, x: Tensor, *more: Any, **options: Any) -> Tensor:
    weight = module.weight
    if more or options or x.dtype != weight.dtype:
        return own(x, *more, **options)
    if x.device.type != "cpu":  # there torch has a fused kernel
        return F.rms_norm(x, weight.shape, weight, epsilon)
    if torch.is_grad_enabled():
        return _Norm.apply(x, weight, epsilon)  # type: ignore[no-any-return,no-untyped-call]
    return _normed(x, epsilon)[0].mul_(weight)


def _normed(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.float32, copy=True)
    factor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return wide.mul_(factor).to(x.dtype), factor


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, factor = _normed(x, epsilon)
        ctx.save_for_backward(normed, factor, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor, Tensor | None, None]:
        normed, factor, weight = ctx.saved_tensors
        for_weight = (given * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        scaled = given * weight
        along = (scaled * normed).mean(-1, keepdim=True)
        return scaled.addcmul_(normed, along, value=-1).mul_(factor.to(scaled.dtype)), for_weight, None
