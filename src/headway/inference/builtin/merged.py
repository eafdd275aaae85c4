"""A second copy of the weights, made for decoding: LoRA merged in, in the compute precision, packed on a CPU."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from headway.core.progress import tick
from headway.models import adapters
from headway.models.policy import PolicyModel

Product = Callable[[Tensor], Tensor]


@contextlib.contextmanager
def merged_weights(network: PolicyModel, rows: int) -> Iterator[None]:
    """Run the linear layers from the copy. It is made anew each time, so it is never stale and no error builds up."""
    changed = []
    try:
        own, fused = network.model.get_output_embeddings(), set(itertools.chain(*network.siblings))
        layers = [network.head.layer if network.head and x is own else x for x in _mergeable(network.model)]
        for family in (*network.siblings, *([layer] for layer in layers if layer not in fused)):
            for module, product in zip(family, _products(family, network, rows), strict=True):
                changed.append((module, vars(module).get("forward")))
                module.forward = product
            tick()
        yield
    finally:
        for module, forward in changed:
            del module.forward
            if forward:
                module.forward = forward


def find_siblings(model: nn.Module, run: Callable[[], object]) -> list[list[nn.Module]]:
    """Return the layers that run() calls one after the other on one tensor, such as query, key and value."""
    calls: list[tuple[nn.Module, Tensor]] = []
    with contextlib.ExitStack() as stack:
        for layer in _mergeable(model):
            stack.enter_context(layer.register_forward_pre_hook(lambda module, x: calls.append((module, x[0]))))
        run()
    families = [[module for module, _ in same] for _, same in itertools.groupby(calls, key=lambda call: id(call[1]))]
    each_once = len({module for module, _ in calls}) == len(calls)
    return [family for family in families if len(family) > 1 and each_once]


def _mergeable(module: Any) -> Iterator[nn.Module]:
    """Leave out layers that are quantized, or have a forward of their own."""
    if not isinstance(module, lora.LoraLayer | nn.Linear | Conv1D):
        for child in module.children():
            yield from _mergeable(child)
    elif not isinstance(module, lora.LoraLayer) or adapters.is_plain(module):
        base = _base(module)
        yield from [module] if type(base) in (nn.Linear, Conv1D) and "forward" not in vars(base) else []


def _base(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, lora.LoraLayer) else module


def _weight(module: Any, dtype: torch.dtype) -> Tensor:
    base = _base(module)
    weight: Tensor = base.weight.T if isinstance(base, Conv1D) else base.weight
    if module is not base:  # the product adds in float32, so the sum is rounded once
        up, down = (side["default"].weight.to(weight.dtype) for side in (module.lora_B, module.lora_A))
        weight = torch.addmm(weight, up, down, alpha=module.scaling["default"])
    return weight.to(dtype)


def _products(family: list[nn.Module], network: PolicyModel, rows: int) -> list[Product]:
    """One product serves a family: the first member to be called computes for all."""
    dtype = network.dtype
    weights, biases = [_weight(module, dtype) for module in family], [_base(module).bias for module in family]
    sizes, bias = [len(weight) for weight in weights], None
    if any(own is not None for own in biases):
        filled = (w.new_zeros(len(w)) if b is None else b.to(dtype) for w, b in zip(weights, biases, strict=True))
        bias = torch.cat(list(filled))
    weight = torch.cat(weights) if len(family) > 1 else weights[0]
    product = (network.native and network.native.product(weight, bias)) or _product(weight, bias, rows)
    if len(family) == 1:
        return [product]
    pending: dict[int, tuple[Tensor, Tensor]] = {}

    def share(member: int, x: Tensor) -> Tensor:
        if member not in pending or pending[member][0] is not x:
            pending.update(enumerate((x, part) for part in product(x).split_with_sizes(sizes, -1)))
        return pending.pop(member)[1]

    return [functools.partial(share, member) for member in range(len(family))]


def _product(weight: Tensor, bias: Tensor | None, rows: int) -> Product:
    dtype, outputs = weight.dtype, len(weight)
    if not _can_pack(weight):
        return lambda x: F.linear(x.to(dtype), weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    multiply = torch.ops.mkldnn._linear_pointwise.default

    def product(x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], outputs)
        return multiply(x if x.dtype == dtype else x.to(dtype), packed, bias, "none", [], "")  # type: ignore[no-any-return]

    return product


def _can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
