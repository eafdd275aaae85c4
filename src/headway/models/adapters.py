"""PEFT's LoRA layers, computed with fewer passes over their outputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from headway.models.patching import replace_forward


def is_plain(layer: Any) -> bool:
    """Return whether a LoRA layer adds just the product of two matrices, which DoRA and its like do not."""
    return not layer.lora_variant and "default" in layer.lora_B and layer.lora_B["default"].bias is None


def leave_inputs_narrow(model: nn.Module) -> None:
    """Have autocast narrow the adapters, where PEFT would widen their inputs to float32."""
    for module in model.modules():
        if isinstance(module, lora.LoraLayer):
            module.cast_input_dtype_enabled = False


def plain_layers(model: nn.Module) -> list[Any]:
    """Return the LoRA layers that `fuse` applies to, over a 4-bit base too."""
    return [
        module
        for module in model.modules()
        if isinstance(module, lora.LoraLayer) and type(module).__name__ in ("Linear", "Linear4bit") and is_plain(module)
    ]


def fuse(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for layer in plain_layers(model):
        replace_forward(layer, functools.partial(_forward, layer), undo)


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch also flips requires_grad, of which FSDP takes lasting note."""
    layers = [module for module in model.modules() if isinstance(module, lora.LoraLayer)]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _forward(layer: Any, x: Tensor) -> Tensor:
    base, rows = layer.base_layer, x.reshape(-1, x.shape[-1])
    if layer.disable_adapters:
        return base(x)  # type: ignore[no-any-return]
    down, up, scale = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
    frozen = type(base) is nn.Linear and not any(parameter.requires_grad for parameter in base.parameters())
    if frozen and (base.weight.dtype.itemsize == 2 or not torch.is_autocast_enabled(x.device.type)):  # one precision
        inputs = rows.to(base.weight.dtype), base.weight, base.bias, down, up, scale
        output: Tensor = _Adapted.apply(*inputs)  # type: ignore[no-untyped-call]
    else:
        output = base(rows)
        output = output.addmm(F.linear(rows, down).to(output.dtype), up.to(output.dtype).T, alpha=scale)
    return output.view(*x.shape[:-1], -1)


class _Adapted(torch.autograd.Function):
    """A frozen layer and its adapter. Each way, the adapter's wide product is added to the other as it is made."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        down, up = down.to(x.dtype), up.to(x.dtype)
        narrow = x @ down.T
        ctx.save_for_backward(x, weight, down, up, narrow)
        ctx.scale = scale
        return F.linear(x, weight, bias).addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, wide: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, narrow = ctx.saved_tensors
        back = (wide @ up).mul_(ctx.scale)
        for_x = (wide @ weight).addmm_(back, down) if ctx.needs_input_grad[0] else None
        return for_x, None, None, back.T @ x, (narrow.T @ wide).mul_(ctx.scale).T, None
