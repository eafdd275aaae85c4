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
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from headway.models import adapters
from headway.models.anatomy import encoder_modules
from headway.models.patching import replace_forward
from headway.models.policy import PolicyModel
from headway.utils.progress import tick

Product = Callable[[Tensor], Tensor]  # a linear layer's forward: [..., inputs] to [..., outputs]


def merge(policy: PolicyModel, rows: int, undo: contextlib.ExitStack) -> None:
    """Run the linear layers and adapted experts from a second copy, with LoRA merged in and in the compute precision.

    On a CPU the linear layers are packed. `rows` is the batch size that the packing is tuned for.
    Closing `undo` drops the copy.
    """
    head = policy.fast.head
    siblings = policy.fast.siblings
    output_layer = policy.model.get_output_embeddings()
    layers = [head.layer if head and layer is output_layer else layer for layer in _text_layers(policy.model)]
    fused = set(itertools.chain(*siblings))
    singles = [[layer] for layer in layers if layer not in fused]
    for family in (*siblings, *singles):
        for module, product in zip(family, _products(family, policy, rows), strict=True):
            replace_forward(module, product, undo)
        tick()
    for layer in adapters.parameter_layers(policy.model):
        with policy.autocast():  # as in learning, so that both round the sum alike
            adapters.merge_parameter(layer, undo)
        replace_forward(layer, layer.base_layer.__call__, undo)
        tick()
    _fix_dora_scales(policy, undo, skip=set(layers))


def narrow_adapters(policy: PolicyModel, undo: contextlib.ExitStack) -> None:
    """Cast the adapters to the compute precision once, and not for every token. This is for when `merge` is off."""
    for layer in adapters.plain_layers(policy.model):
        for weight in (layer.lora_A["default"].weight, layer.lora_B["default"].weight):
            if weight.dtype != policy.dtype:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.to(policy.dtype)
    _fix_dora_scales(policy, undo, skip=set())


def find_siblings(model: nn.Module, run: Callable[[], object]) -> list[list[nn.Module]]:
    """Return the layers that run() calls one after the other on one tensor, such as query, key and value."""
    calls: list[tuple[nn.Module, Tensor]] = []
    with contextlib.ExitStack() as stack:
        for layer in _text_layers(model):
            stack.enter_context(layer.register_forward_pre_hook(lambda module, x: calls.append((module, x[0]))))
        run()
    called_modules = {module for module, _ in calls}
    if len(called_modules) != len(calls):  # some layer is called twice
        return []
    families = []
    for _, same_input in itertools.groupby(calls, key=lambda call: id(call[1])):
        family = [module for module, _ in same_input]
        if len(family) > 1:
            families.append(family)
    return families


def _text_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers to merge. A vision tower's are left alone, since the learner uses its features too."""
    encoder = encoder_modules(model)
    return [layer for layer in _mergeable(model) if layer not in encoder]


def _mergeable(module: Any) -> Iterator[nn.Module]:
    """Yield the linear layers, leaving out those that are quantized or have a forward of their own."""
    if isinstance(module, lora.ParamWrapper):
        return
    if isinstance(module, ModulesToSaveWrapper):  # its original is only the reference
        yield from _mergeable(module.modules_to_save)
    elif not isinstance(module, lora.LoraLayer | nn.Linear | Conv1D):
        for child in module.children():
            yield from _mergeable(child)
    elif not isinstance(module, lora.LoraLayer) or adapters.is_plain(module) or adapters.is_dora(module):
        base = _base(module)
        if type(base) in (nn.Linear, Conv1D) and "forward" not in vars(base):
            yield module


def _base(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, lora.LoraLayer) else module


def _weight(module: Any, dtype: torch.dtype) -> Tensor:
    """Return the layer's weight, [outputs, inputs], with any LoRA merged in."""
    base = _base(module)
    weight: Tensor = base.weight.T if isinstance(base, Conv1D) else base.weight
    if module is not base and adapters.is_dora(module):
        direction, scales = _dora_parts(module)
        weight = direction.mul_(scales[:, None])
    elif module is not base:  # the product adds in float32, so the sum is rounded once
        up = module.lora_B["default"].weight.to(weight.dtype)
        down = module.lora_A["default"].weight.to(weight.dtype)
        weight = torch.addmm(weight, up, down, alpha=module.scaling["default"])
    return weight.to(dtype)


def _dora_parts(layer: Any) -> tuple[Tensor, Tensor]:
    """Return a DoRA layer's weight plus LoRA, [outputs, inputs], and what scales each row of that. Both are float32."""
    base = layer.get_base_layer()
    weight = dequantize_module_weight(base).float()
    up = layer.lora_B["default"].weight.float()
    down = layer.lora_A["default"].weight.float()
    direction = torch.addmm(weight.T if isinstance(base, Conv1D) else weight, up, down, alpha=layer.scaling["default"])
    return direction, layer.lora_magnitude_vector["default"].weight / torch.linalg.norm(direction, dim=1)


def _fix_dora_scales(policy: PolicyModel, undo: contextlib.ExitStack, skip: set[nn.Module]) -> None:
    """Take the norms of DoRA layers that are not merged once. PEFT would go over the whole weight for every token."""
    for layer in adapters.dora_layers(policy.model):
        if layer not in skip:
            _, scales = _dora_parts(layer)
            replace_forward(layer, functools.partial(_dora_forward, layer, scales), undo)
            tick()


def _dora_forward(layer: Any, scales: Tensor, x: Tensor) -> Tensor:
    output: Tensor = layer.base_layer(x)
    low_rank = layer.lora_B["default"](layer.lora_A["default"](x)) * layer.scaling["default"]
    bias = layer.base_layer.bias
    unbiased = output if bias is None else output - bias
    change: Tensor = (scales - 1) * unbiased + scales * low_rank
    return (output + change).to(output.dtype)


def _products(family: list[nn.Module], policy: PolicyModel, rows: int) -> list[Product]:
    """Return a forward for each of some layers that read the same input. The first to be called computes for all."""
    weights = [_weight(module, policy.dtype) for module in family]
    sizes = [len(weight) for weight in weights]
    bias = _joined_bias(family, weights, policy.dtype)
    weight = torch.cat(weights) if len(family) > 1 else weights[0]
    native_product = policy.fast.native.product(weight, bias) if policy.fast.native else None
    product = native_product or _product(weight, bias, rows)
    if len(family) == 1:
        return [product]
    pending: dict[int, tuple[Tensor, Tensor]] = {}  # by member: an input, and the member's output for it

    def forward(member: int, x: Tensor) -> Tensor:
        if member not in pending or pending[member][0] is not x:
            for number, output in enumerate(product(x).split_with_sizes(sizes, -1)):
                pending[number] = (x, output)
        return pending.pop(member)[1]

    return [functools.partial(forward, member) for member in range(len(family))]


def _joined_bias(family: list[nn.Module], weights: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    """Return the layers' biases end to end, with zeros for a layer that has none. Return None if none has one."""
    biases = [_base(module).bias for module in family]
    if all(bias is None for bias in biases):
        return None
    parts = [
        weight.new_zeros(len(weight)) if bias is None else bias.to(dtype)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    return torch.cat(parts)


def _product(weight: Tensor, bias: Tensor | None, rows: int) -> Product:
    """Return a linear layer's forward, with the weight packed for oneDNN where that is possible."""
    dtype = weight.dtype
    outputs = len(weight)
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
