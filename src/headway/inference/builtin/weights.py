"""The weights as decoding reads them. They are made anew for each session, so they are never stale."""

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

from headway.models import adapters
from headway.models.patching import replace_forward
from headway.models.policy import PolicyModel
from headway.utils.progress import tick

Product = Callable[[Tensor], Tensor]


def merge(policy: PolicyModel, rows: int, undo: contextlib.ExitStack) -> None:
    """Run the linear layers from a second copy: LoRA merged in, in the compute precision, and packed on a CPU."""
    head, siblings = policy.fast.head, policy.fast.siblings
    own, fused = policy.model.get_output_embeddings(), set(itertools.chain(*siblings))
    layers = [head.layer if head and layer is own else layer for layer in _mergeable(policy.model)]
    for family in (*siblings, *([layer] for layer in layers if layer not in fused)):
        for module, product in zip(family, _products(family, policy, rows), strict=True):
            replace_forward(module, product, undo)
        tick()


def narrow_adapters(policy: PolicyModel, undo: contextlib.ExitStack) -> None:
    """With no second copy, round only the adapters to the compute precision, which spares doing so for every token."""
    for layer in adapters.plain_layers(policy.model):
        for weight in (layer.lora_A["default"].weight, layer.lora_B["default"].weight):
            if weight.dtype != policy.dtype:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.to(policy.dtype)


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


def _products(family: list[nn.Module], policy: PolicyModel, rows: int) -> list[Product]:
    """One product serves a family: the first member to be called computes for all."""
    dtype = policy.dtype
    weights, biases = [_weight(module, dtype) for module in family], [_base(module).bias for module in family]
    sizes, bias = [len(weight) for weight in weights], None
    if any(own is not None for own in biases):
        filled = (w.new_zeros(len(w)) if b is None else b.to(dtype) for w, b in zip(weights, biases, strict=True))
        bias = torch.cat(list(filled))
    weight = torch.cat(weights) if len(family) > 1 else weights[0]
    product = (policy.fast.native and policy.fast.native.product(weight, bias)) or _product(weight, bias, rows)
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
