"""A second copy of the weights, made for decoding: LoRA merged in, in the compute precision, packed on a CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from headway.core.progress import tick
from headway.model import adapters
from headway.model.network import Network


@contextlib.contextmanager
def merged_weights(network: Network, rows: int) -> Iterator[None]:
    """Run the linear layers from the copy. It is made anew each time, so it is never stale and no error builds up."""
    changed = []
    try:
        own = network.model.get_output_embeddings()
        layers = [
            network.head.layer if network.head and layer is own else layer for layer in _linear_layers(network.model)
        ]
        for module in layers:
            if product := _product(module, network.dtype, rows):
                changed.append((module, vars(module).get("forward")))
                module.forward = product
                tick()
        yield
    finally:
        for module, forward in changed:
            del module.forward
            if forward:
                module.forward = forward


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, lora.LoraLayer | nn.Linear | Conv1D):
        yield module
    else:
        for child in module.children():
            yield from _linear_layers(child)


def _product(module: Any, dtype: torch.dtype, rows: int) -> Callable[[Tensor], Tensor] | None:
    adapted = isinstance(module, lora.LoraLayer)
    base = module.get_base_layer() if adapted else module
    if type(base) not in (nn.Linear, Conv1D) or "forward" in vars(base):
        return None  # quantized, or with a forward of its own
    weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    if adapted:
        if not adapters.is_plain(module):
            return None
        up, down = module.lora_B["default"].weight, module.lora_A["default"].weight
        weight = weight.to(torch.float32, copy=True).addmm_(up, down, alpha=module.scaling["default"])
    weight, bias = weight.to(dtype), None if base.bias is None else base.bias.to(dtype)
    if not _can_pack(weight):
        return lambda x: F.linear(x.to(dtype), weight, bias)
    packed, outputs = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows), len(weight)

    def product(x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], outputs)
        return torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, "none", [], "")  # type: ignore[no-any-return]

    return product


def _can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
