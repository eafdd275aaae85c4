"""rowwise.c, with gradients. C trusts the shapes that it is given, so each kernel has a `can_` method to ask first."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headway.models.kernels.cpu import building

_LANES = 16  # of the widest vectors


class Rowwise:
    """The RMS norm, SwiGLU, the rotary embedding and log-probs, in one dtype."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._norm = building.function(library, "norm", 3, 3, 1)
        self._norm_backward = building.function(library, "norm_backward", 4, 3, 1)
        self._swiglu = building.function(library, "swiglu", 3, 4)
        self._swiglu_backward = building.function(library, "swiglu_backward", 5, 3)
        self._rotate = building.function(library, "rotate", 4, 5)
        self._logprobs = building.function(library, "logprobs", 4, 3, 3)

    def can_take(self, x: Tensor) -> bool:
        """Return whether x, [..., width], has the dtype and a width that the kernels work on."""
        width = x.shape[-1]
        return x.dtype == self._dtype and width > 0 and width % _LANES == 0

    def can_norm(self, x: Tensor, weight: Tensor) -> bool:
        return self.can_take(x) and weight.dtype == x.dtype and weight.shape == x.shape[-1:]

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if torch.is_grad_enabled():
            return _Norm.apply(self, x, weight, epsilon)  # type: ignore[no-any-return,no-untyped-call]
        x, weight = x.contiguous(), weight.contiguous()
        output = torch.empty_like(x)
        self._norm(output.data_ptr(), x.data_ptr(), weight.data_ptr(), *_sizes(x), epsilon)
        return output

    def norm_backward(self, grad: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        tensors = [x.new_empty(x.shape), grad.contiguous(), x.contiguous(), weight.contiguous()]
        self._norm_backward(*map(Tensor.data_ptr, tensors), *_sizes(x), epsilon)
        return tensors[0]

    def can_swiglu(self, gate: Tensor, up: Tensor) -> bool:
        return self.can_take(gate) and up.dtype == gate.dtype and up.shape == gate.shape

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """Return silu(gate) * up. Only those two are kept for the backward pass."""
        if torch.is_grad_enabled():
            return _SwiGLU.apply(self, gate, up)  # type: ignore[no-any-return,no-untyped-call]
        output = gate.new_empty(gate.shape)
        gate, up = gate.reshape(-1, gate.shape[-1]), up.reshape(-1, gate.shape[-1])
        if gate.stride() != up.stride() or gate.stride(1) != 1:
            gate, up = gate.contiguous(), up.contiguous()
        self._swiglu(output.data_ptr(), gate.data_ptr(), up.data_ptr(), gate.stride(0), *_sizes(gate))
        return output

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        grads = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        tensors = [*grads, grad.contiguous(), gate.contiguous(), up.contiguous()]
        self._swiglu_backward(*map(Tensor.data_ptr, tensors), *_sizes(gate))
        return grads

    def can_rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        shape = x.shape
        fits = len(shape) == 4 and cos.shape == sin.shape == (shape[0], *shape[2:]) and shape[3] % (2 * _LANES) == 0
        is_fixed = not (cos.requires_grad or sin.requires_grad)
        return fits and is_fixed and 0 not in shape and x.dtype == cos.dtype == sin.dtype == self._dtype

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *, transposed: bool = False) -> Tensor:
        """Apply the rotary embedding. x: [batch, heads, time, width]. cos, sin: [batch, time, width]."""
        if torch.is_grad_enabled():
            return _Rotation.apply(self, x, cos, sin)  # type: ignore[no-any-return,no-untyped-call]
        batch, heads, time, width = x.shape
        tensors = [x.new_empty(batch, time, heads, width), x.transpose(1, 2).contiguous()]
        tensors += [cos.contiguous(), sin.contiguous()]
        sizes = batch * time, heads * width, torch.get_num_threads()
        self._rotate(*map(Tensor.data_ptr, tensors), width, transposed, *sizes)
        return tensors[0].transpose(1, 2)

    def logprobs(
        self, raw: Tensor, targets: Tensor, *, scale: float, softcap: float | None, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Return the targets' log-probs and the entropies, both float32 [rows]. raw: contiguous [rows, vocabulary].

        `raw` is overwritten with −∂ log-prob / ∂ raw, without the factor scale / temperature.
        """
        if not (self.can_take(raw) and raw.is_contiguous() and targets.shape == raw.shape[:1]):
            raise ValueError(f"Logits of {tuple(raw.shape)} in {raw.dtype} do not fit the kernel or their targets.")
        if ((targets < 0) | (targets >= raw.shape[1])).any():
            raise IndexError(f"A token's id is outside the model's vocabulary of {raw.shape[1]}.")
        logprobs, entropies = torch.empty(2, len(raw), dtype=torch.float32)
        tensors = [logprobs, entropies, raw, targets.long().contiguous()]
        self._logprobs(*map(Tensor.data_ptr, tensors), *_sizes(raw), scale, softcap or 0, temperature)
        return logprobs, entropies


def _sizes(x: Tensor) -> tuple[int, int, int]:
    """Return the rows, their width and the threads."""
    width = x.shape[-1]
    return x.numel() // width, width, torch.get_num_threads()


# In `forward` and `backward` gradients are off, so there each of these calls reaches its kernel.


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Rowwise, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.rest = kernels, epsilon
        return kernels.norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (kernels, epsilon) = ctx.saved_tensors, ctx.rest
        grad_weight = None
        if ctx.needs_input_grad[2]:
            grad_weight = (grad * F.rms_norm(x, weight.shape, eps=epsilon)).reshape(-1, len(weight)).sum(0)
        return None, kernels.norm_backward(grad, x, weight, epsilon), grad_weight, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Rowwise, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels = kernels
        return kernels.swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.swiglu_backward(grad, *ctx.saved_tensors)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Rowwise, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.kernels.rotate(grad, *ctx.saved_tensors, transposed=True), None, None
