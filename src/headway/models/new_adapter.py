"""Put a new LoRA adapter on a model, where the `lora` table says."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from transformers.pytorch_utils import Conv1D

from headway.config.tables import ALL_LINEAR, Lora, names_experts
from headway.errors import InputError, did_you_mean
from headway.models import hub_kernels
from headway.models.anatomy import blocks_of, encoder_parameters, vision_parameters
from headway.utils.text import summarize


@hub_kernels.hidden()
def add(model: Any, settings: Lora, first: int, *, with_encoder: bool) -> Any:
    """Add LoRA to the blocks from number `first` on, and perhaps the vision tower. Return the PeftModel."""
    modules = _modules_in(model, blocks_of(model)[first:])
    if with_encoder:
        owners = [name.rpartition(".")[0] for name in vision_parameters(model)]
        modules |= {name: model.get_submodule(name) for name in owners}
    linear = {name: module for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
    experts = fused_experts(modules)
    saved = _modules_to_save(model, settings.modules_to_save, first)
    targets = [name for name in _targets(model, settings.targets, linear, experts) if not _is_inside(name, saved)]
    target_modules = [name for name in targets if name in linear]
    target_parameters = [name for name in targets if name in experts]
    if target_parameters and settings.use_dora:
        raise InputError("PEFT has no DoRA for fused experts. Remove lora.use_dora, or the experts from lora.targets.")
    alpha = settings.alpha or 0.0
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=target_modules,
        target_parameters=target_parameters or None,
        modules_to_save=saved or None,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        task_type="CAUSAL_LM",
    )
    try:
        adapter = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"LoRA does not fit this model: {summarize(error)} Set lora.targets, or lora.rank = 0."
        ) from None
    if experts:  # PEFT shortens the names, and on loading would take a bare `down_proj` to mean the experts' too
        config.target_modules = set(target_modules)
    if settings.use_dora and model.device.type != "meta":
        _measure_magnitudes(model)
    return adapter


def fused_experts(modules: dict[str, nn.Module]) -> list[str]:
    """Return the full names of the parameters, among these modules', that hold one matrix for each expert."""
    found = []
    for name, module in modules.items():
        if name.endswith(".experts"):
            found += [f"{name}.{own}" for own, p in module.named_parameters(recurse=False) if p.ndim == 3]
    return found


def experts_left_out(model: Any, settings: Lora) -> str | None:
    """Return a notice if a new adapter leaves out fused experts that its targets might be thought to reach."""
    experts = fused_experts(_modules_in(model, blocks_of(model)))
    if not experts or any(map(names_experts, settings.targets)):
        return None
    mixture = model.get_submodule(experts[-1].rsplit(".", 2)[0])  # with its router and any shared expert
    adapted_beside = any(isinstance(module, lora.LoraLayer) for module in mixture.modules())
    if settings.targets and ALL_LINEAR not in settings.targets and not adapted_beside:
        return None
    wanted = ", ".join(f'"{target}"' for target in [*(settings.targets or [ALL_LINEAR]), "experts"])
    return (
        "LoRA leaves out this model's experts, which are not linear layers. "
        f"To train them too, start a run with lora.targets = [{wanted}]."
    )


def _modules_in(model: Any, blocks: nn.Module) -> dict[str, nn.Module]:
    inside = set(blocks.modules())
    return {name: module for name, module in model.named_modules() if module in inside}


def _targets(model: Any, wanted: list[str], linear: dict[str, Any], experts: list[str]) -> list[str]:
    """Return the full names of the linear layers and fused experts that `lora.targets` selects."""
    chosen: set[str] = set()
    for target in wanted or [ALL_LINEAR]:
        if target == ALL_LINEAR:
            chosen |= linear.keys() - _mixer_projections(model)
            continue
        found = _ending_in(target, linear)
        if names_experts(target):
            found += [name for name in experts if _ending_in(target, [name, name.rpartition(".")[0]])]
        if not found:
            names = sorted({name.rpartition(".")[2] for name in linear})
            if experts:
                names += ["experts", *sorted({f"experts.{name.rpartition('.')[2]}" for name in experts})]
            raise InputError(f'lora.targets: the model has no linear layer "{target}". It has: {", ".join(names)}.')
        chosen.update(found)
    return [name for name in (*linear, *experts) if name in chosen]


def _mixer_projections(model: Any) -> set[str]:
    """Return the layers of recurrent mixers that `all-linear` leaves out.

    Mamba reads the weight of `dt_proj` without calling it, and PEFT refuses `out_proj` in most Mamba models. Gated
    DeltaNet's `out_proj` can be adapted if it is named. Adding it here would change what a resumed run trains.
    """
    mixers = {name.rpartition(".")[0] for name, _ in model.named_parameters() if name.endswith(".A_log")}
    return {f"{mixer}.{layer}" for mixer in mixers for layer in ("dt_proj", "out_proj")}


def _modules_to_save(model: Any, wanted: list[str], first: int) -> list[str]:
    """Return the full names of the modules that `lora.modules_to_save` selects.

    PEFT would ignore a name that matches nothing, and would match one such as `norm` in the vision tower too.
    """
    if not wanted:
        return []
    frozen = {id(parameter) for parameter in encoder_parameters(model).values()}
    below = set(blocks_of(model)[:first].modules())
    if first:
        below.update(module for module in model.modules() if isinstance(module, nn.Embedding))
    present = []
    trainable = []
    for name, module in model.named_modules():
        parameters = {id(parameter) for parameter in module.parameters()}
        if parameters:
            present.append(name)
        if parameters and not parameters & frozen and below.isdisjoint(module.modules()):
            trainable.append(name)

    chosen = []
    for target in wanted:
        if not _ending_in(target, present):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in trainable})
            raise InputError(f'lora.modules_to_save: the model has no module "{target}" with weights.{hint}')
        if not _ending_in(target, trainable):
            raise InputError(
                f'lora.modules_to_save: "{target}" is in the vision tower or its projector, or lies below '
                "train_layers. Remove it."
            )
        chosen += _ending_in(target, trainable)
    for name in chosen:
        if any(not parameter.is_floating_point() for parameter in model.get_submodule(name).parameters()):
            raise InputError(f"lora.modules_to_save: {name} is quantized, so it cannot be trained. Remove it.")
    return [name for name in dict.fromkeys(chosen) if not _is_inside(name.rpartition(".")[0], chosen)]


def _ending_in(suffix: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{suffix}")]


def _is_inside(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


@torch.no_grad()
def _measure_magnitudes(model: Any) -> None:
    """Set DoRA's magnitudes in float32. PEFT rounds them, so that a new adapter would change the model."""
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer):
            weight = dequantize_module_weight(layer.get_base_layer()).float()
            inputs = 0 if isinstance(layer.get_base_layer(), Conv1D) else 1
            layer.lora_magnitude_vector["default"].weight.data = torch.linalg.norm(weight, dim=inputs)
