"""PEFT's LoRA layers, computed with fewer passes over their outputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn


def is_plain(layer: Any) -> bool:
    """Return whether a LoRA layer adds just the product of two matrices, which DoRA and its like do not."""
    return not layer.lora_variant and "default" in layer.lora_B and layer.lora_B["default"].bias is None


def streamline(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast narrows the adapter instead of widening its input
        if type(module) is lora.Linear and is_plain(module):
            module.forward = functools.partial(_forward, module)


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
    """Scale the narrow product rather than the wide one, and add the wide one as it is made."""
    rows = x.reshape(-1, x.shape[-1])
    output: Tensor = layer.base_layer(rows)
    if not layer.disable_adapters:
        narrow = F.linear(rows, layer.lora_A["default"].weight) * layer.scaling["default"]
        output.addmm_(narrow.to(output.dtype), layer.lora_B["default"].weight.to(output.dtype).T)
    return output.view(*x.shape[:-1], -1)
