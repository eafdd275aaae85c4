"""An RMS norm in place of the model's own, which makes eight passes and keeps two float32 copies of its input."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headway.models.kernels.cpu.rowwise import Rowwise
from headway.models.patching import replace_forward


@torch.no_grad()
def fuse(model: nn.Module, undo: ExitStack, kernels: Rowwise | None = None) -> int:
    """Replace each RMS norm whose output is seen to match ours, and return how many were replaced."""
    count = 0
    for module in model.modules():
        weight = getattr(module, "weight", None)
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        is_norm = type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.ndim == 1
        if is_norm and epsilon and _is_standard(module, epsilon):
            replace_forward(module, functools.partial(_forward, module, module.forward, epsilon, kernels), undo)
            count += 1
    return count


def _is_standard(module: Any, epsilon: float) -> bool:
    """Return whether the module computes a standard RMS norm.

    It is tried with a weight of our own, since its own may be a shard. One row of the input is small enough to show
    another epsilon.
    """
    width = len(module.weight)
    weight = torch.arange(width).cos()
    row = torch.arange(width).sin() + 0.5
    magnitudes = torch.tensor([[1], [epsilon**0.5]])
    probe = (row * magnitudes)[None]  # [1, 2, width]
    try:
        output = torch.func.functional_call(module, {"weight": weight}, (probe,))
        return torch.allclose(output, _normed(probe, epsilon)[0] * weight, rtol=1e-5, atol=1e-6)
    except (TypeError, RuntimeError):  # it takes other arguments, or another shape
        return False


def _forward(
    module: Any,
    own: Callable[..., Tensor],
    epsilon: float,
    kernels: Rowwise | None,
    x: Tensor,
    *more: Any,
    **options: Any,
) -> Tensor:
    weight = module.weight
    if more or options or x.dtype != weight.dtype:
        return own(x, *more, **options)
    if kernels and kernels.can_norm(x, weight):
        return kernels.norm(x, weight, epsilon)
    if not x.is_cpu:  # there torch has a fused kernel, which from 2.12 autocast would run in float32
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, weight.shape, weight, epsilon)
    if torch.is_grad_enabled():
        return _Norm.apply(x, weight, epsilon)  # type: ignore[no-any-return,no-untyped-call]
    return _normed(x, epsilon)[0].mul_(weight)


def _normed(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return x, [..., width], divided by its root mean square, and the float32 factor that does so, [..., 1]."""
    wide = x.to(torch.float32, copy=True)
    mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    factor = mean_square.add_(epsilon).rsqrt_()
    return wide.mul_(factor).to(x.dtype), factor


class _Norm(torch.autograd.Function):
    """An RMS norm for the CPU. For the backward pass it saves the normed input, in the precision that it came in."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, factor = _normed(x, epsilon)
        ctx.save_for_backward(normed, factor, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        normed, factor, weight = ctx.saved_tensors
        grad_weight = (grad_output * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad_normed = grad_output * weight
        projection = (grad_normed * normed).mean(-1, keepdim=True)
        grad_x = grad_normed.addcmul_(normed, projection, value=-1).mul_(factor.to(grad_normed.dtype))
        return grad_x, grad_weight, None
