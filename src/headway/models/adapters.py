"""PEFT's LoRA layers, computed with fewer passes over their outputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from headway.models.patching import replace_forward


class LowRank(NamedTuple):
    """The matrix scale * left @ right."""

    left: Tensor
    right: Tensor
    scale: float = 1.0


def matmul(x: Tensor, weight: Tensor, plus: LowRank | None = None) -> Tensor:
    """Return x @ weight + plus."""
    output = x @ weight
    return output.addmm_(plus.left, plus.right, alpha=plus.scale) if plus else output


Matmul = Callable[[Tensor, Tensor, LowRank | None], Tensor]  # as `matmul`, but it need give no gradient


def is_plain(layer: Any) -> bool:
    """Return whether a LoRA layer adds just the product of two matrices, which DoRA and its like do not."""
    return not layer.lora_variant and "default" in layer.lora_B and layer.lora_B["default"].bias is None


def is_dora(layer: Any) -> bool:
    """Return whether a LoRA layer is a linear one with DoRA, and with nothing else unusual."""
    is_linear = type(layer).__name__ in ("Linear", "Linear4bit")
    return is_linear and layer.use_dora.get("default", False) and layer.lora_B["default"].bias is None


def prepare(model: nn.Module) -> None:
    """Set up the LoRA layers for both the plain path and the fast one.

    PEFT no longer casts their inputs up to float32, so that autocast casts the adapters down instead. DoRA keeps the
    cast, since it takes its norms in the precision of its input.
    """
    for module in model.modules():
        if isinstance(module, lora.LoraLayer) and not is_dora(module):
            module.cast_input_dtype_enabled = False
    for layer in parameter_layers(model):
        layer.forward = functools.partial(_parameter_forward, layer)


def dora_layers(model: nn.Module) -> list[Any]:
    """Return the LoRA layers for which `is_dora` holds."""
    return [module for module in model.modules() if isinstance(module, lora.LoraLayer) and is_dora(module)]


def parameter_layers(model: nn.Module) -> list[Any]:
    """Return the LoRA layers that adapt a bare parameter, such as fused experts. Those of one module are nested."""
    return [module for module in model.modules() if isinstance(module, lora.ParamWrapper)]


def merge_parameter(layer: Any, undo: contextlib.ExitStack) -> None:
    """Give the module that one of `parameter_layers` wraps its parameter with LoRA added, until `undo` is closed."""
    parameters = layer.get_base_layer()._parameters
    own = parameters[layer.parameter_name]
    merged = own + layer.get_delta_weight("default")
    undo.callback(parameters.__setitem__, layer.parameter_name, own)
    parameters[layer.parameter_name] = merged


def plain_layers(model: nn.Module) -> list[Any]:
    """Return the LoRA layers that `fuse` applies to, over a 4-bit base too."""
    return [
        module
        for module in model.modules()
        if isinstance(module, lora.LoraLayer) and type(module).__name__ in ("Linear", "Linear4bit") and is_plain(module)
    ]


def fuse(model: nn.Module, undo: contextlib.ExitStack, matmul: Matmul = matmul) -> None:
    """Give the plain LoRA layers the faster forward of this module, until `undo` is closed."""
    for layer in plain_layers(model):
        replace_forward(layer, functools.partial(_forward, layer, matmul), undo)


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Run the model without its adapters. PEFT's own switch also flips requires_grad, which FSDP would remember."""
    layers: list[Any] = [
        module for module in model.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _parameter_forward(layer: Any, *arguments: Any, **options: Any) -> Any:
    """Compute one of `parameter_layers`. PEFT's own forward changes the module's class and parameters at each call."""
    with contextlib.ExitStack() as undo:
        if not layer.disable_adapters:
            merge_parameter(layer, undo)
        return layer.base_layer(*arguments, **options)


def _forward(layer: Any, matmul: Matmul, x: Tensor) -> Tensor:
    """Compute a LoRA layer, [..., inputs] to [..., outputs]."""
    base = layer.base_layer
    rows = x.reshape(-1, x.shape[-1])
    frozen = type(base) is nn.Linear and not any(parameter.requires_grad for parameter in base.parameters())
    in_one_precision = frozen and (base.weight.dtype.itemsize == 2 or not torch.is_autocast_enabled(x.device.type))
    if layer.disable_adapters:
        if torch.is_grad_enabled() or not in_one_precision or base.bias is not None:
            return base(x)  # type: ignore[no-any-return]
        # By the policy's own product, so that the KL of a new adapter is exactly 0.
        return matmul(rows.to(base.weight.dtype), base.weight.T, None).view(*x.shape[:-1], base.out_features)
    down = layer.lora_A["default"].weight
    up = layer.lora_B["default"].weight
    scale = layer.scaling["default"]
    if in_one_precision:
        inputs = rows.to(base.weight.dtype), base.weight, base.bias, down, up, scale, matmul
        output: Tensor = _Adapted.apply(*inputs)  # type: ignore[no-untyped-call]
    else:
        output = base(rows)
        low_rank = F.linear(rows, down).to(output.dtype)
        output = output.addmm(low_rank, up.to(output.dtype).T, alpha=scale)
    return output.view(*x.shape[:-1], output.shape[-1])


class _Adapted(torch.autograd.Function):
    """A frozen linear layer plus its adapter. In both passes, the adapter's product is added in place as it is made.

    x: [tokens, inputs]. weight: [outputs, inputs]. down: [rank, inputs]. up: [outputs, rank].
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float, matmul: Matmul
    ) -> Tensor:
        down = down.to(x.dtype)
        up = up.to(x.dtype)
        low_rank = matmul(x, down.T, None)
        ctx.save_for_backward(x, weight, down, up, low_rank)
        ctx.scale = scale
        ctx.matmul = matmul
        if bias is not None:
            return F.linear(x, weight, bias).addmm_(low_rank, up.T, alpha=scale)
        return matmul(x, weight.T, LowRank(low_rank, up.T, scale))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low_rank = ctx.saved_tensors
        grad_low_rank = ctx.matmul(grad_output, up, None).mul_(ctx.scale)
        grad_x = ctx.matmul(grad_output, weight, LowRank(grad_low_rank, down)) if ctx.needs_input_grad[0] else None
        grad_down = ctx.matmul(grad_low_rank.T, x, None)
        grad_up = ctx.matmul(low_rank.T, grad_output, None).mul_(ctx.scale).T
        return grad_x, None, None, grad_down, grad_up, None, None
