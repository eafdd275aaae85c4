"""A LoRA adapter as PEFT stores it: load all of one or refuse it, and give back all of it for writing."""

from __future__ import annotations

import copy
import re
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor

from headway.errors import InputError
from headway.model_ref import ModelRef
from headway.models import hub_kernels
from headway.models.anatomy import encoder_parameters, is_multimodal, language_model_of
from headway.models.devices import is_out_of_memory
from headway.models.new_adapter import fused_experts
from headway.utils.text import summarize

_PREFIX = "base_model.model."  # of every key in an adapter's file


@hub_kernels.hidden()
def load(model: Any, model_ref: ModelRef) -> Any:
    """Put a saved adapter on its base model, ready to be trained further, and return the PeftModel.

    PEFT only warns of keys that it cannot place, and goes on without them. This raises InputError.
    """
    try:
        config = model_ref.load(peft.PeftConfig)
        if not isinstance(config, peft.LoraConfig):
            raise ValueError(f"it is a {config.peft_type} adapter, and only LoRA is supported")
        config.inference_mode = False
        weights = peft.load_peft_weights(model_ref.name, device="cpu", revision=model_ref.revision)
        weights = _fit_to_model(model, config, weights)
        adapter = _inject(model, config)
        if model.device.type != "meta":
            _fill(adapter, weights, model_ref.name)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        raise InputError(f"The adapter {model_ref.name} cannot be loaded. {summarize(error)}") from None
    return adapter


def tensors_of(adapter: Any) -> dict[str, Tensor]:
    """Return an adapter's tensors by their keys in its file. Those of a sharded model stay sharded.

    What was loaded with it and is not trained comes back as it was read, and not in the compute precision.
    """
    tensors = _live_tensors(adapter)
    for key, as_read in getattr(adapter, "frozen_as_read", {}).items():
        if key not in tensors or not tensors[key].requires_grad:
            tensors[key] = as_read
    return tensors


def config_of(adapter: Any) -> Any:
    """Return the LoraConfig to write beside an adapter's tensors."""
    config = copy.copy(adapter.peft_config["default"])
    config.inference_mode = True  # as PEFT saves it
    model = adapter.get_base_model()
    if is_multimodal(model):  # for a causal task, PEFT's auto classes would load the language model alone, or fail
        kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
        config.task_type = None
        config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return config


def _inject(model: Any, config: Any) -> Any:
    """Add the adapter's layers, in float32 so that loading its weights rounds none."""
    has_experts = bool(fused_experts(dict(model.named_modules())))
    targets = copy.copy(config.target_modules)
    adapter = peft.get_peft_model(model, config)
    if has_experts and not config.target_parameters:  # shortened names would reach the experts at the next load
        config.target_modules = targets
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapter


def _fill(adapter: Any, weights: dict[str, Tensor], name: str) -> None:
    """Load the weights. Raises InputError unless each has a place, and each place a weight."""
    try:
        report = peft.set_peft_model_state_dict(adapter, weights)
        unfilled = set(report.missing_keys)
        missing = [key for key, p in adapter.named_parameters() if p.requires_grad and key in unfilled]
        unused = report.unexpected_keys
    except KeyError as error:  # one of modules_to_save
        missing, unused = [str(error.args[0])], []
    if unused:
        raise InputError(
            f"The adapter {name} has {len(unused)} weights that its base model has no place for, such as "
            f"{_as_stored(min(unused))}. Check base_model_name_or_path and target_modules in its adapter_config.json."
        )
    if missing:
        raise InputError(
            f"The adapter {name} lacks weights that its adapter_config.json calls for, such as "
            f"{_as_stored(min(missing))}. Save it again, or correct target_modules and modules_to_save there."
        )

    encoder = {id(parameter) for parameter in encoder_parameters(adapter.get_base_model()).values()}
    live = _live_tensors(adapter)
    of_encoder = {key: tensor for key, tensor in live.items() if id(tensor) in encoder}
    of_base = {key: weights[key] for key in (weights.keys() - live.keys()) & adapter.state_dict().keys()}  # embeddings
    adapter.frozen_as_read = {key: x.detach().to("cpu", copy=True) for key, x in sorted((of_encoder | of_base).items())}


def _as_stored(name: str) -> str:
    return re.sub(r"(\.modules_to_save)?\.default\b", "", name)


def _live_tensors(adapter: Any) -> dict[str, Tensor]:
    """Return the adapter's own tensors by their keys. PEFT names stand-ins, since it would gather sharded ones."""
    live = dict(adapter.named_parameters(remove_duplicate=False)) | dict(adapter.named_buffers(remove_duplicate=False))
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in live.items()}
    behind = {id(stand_ins[name]): tensor for name, tensor in live.items()}
    named = peft.get_peft_model_state_dict(adapter, stand_ins, save_embedding_layers=False)
    return {key: behind[id(stand_in)] for key, stand_in in named.items()}


def _fit_to_model(model: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Change the config where PEFT would misread it for this model. Return the weights under the model's names."""
    modules = dict(model.named_modules())
    if prefixes := _text_only_prefixes(model, weights):
        names = [*modules, *dict(model.named_parameters())]
        renamed = {saved: own for own in names if (saved := _with_prefix(own, prefixes))}
        _spell_out_targets(config, renamed, modules)
        backwards = {_PREFIX + saved: _PREFIX + own for own, saved in prefixes.items()}
        return {_with_prefix(key, backwards) or key: tensor for key, tensor in weights.items()}
    if fused_experts(modules) and not config.target_parameters and not any(".experts." in key for key in weights):
        # It adapts a shared expert's `down_proj`, say, and PEFT would take that name to mean the fused experts' too.
        linear = {name: name for name, module in modules.items() if isinstance(module, torch.nn.Linear)}
        if any(name.endswith("down_proj") and check_target_module_exists(config, name) for name in linear):
            _spell_out_targets(config, {name: name for name in modules}, modules)
    return weights


def _text_only_prefixes(model: Any, weights: dict[str, Tensor]) -> dict[str, str]:
    """If the adapter was trained on the language model alone, return what that model's class calls each part."""
    if not is_multimodal(model):
        return {}
    language_model = language_model_of(model)
    text_only = tuple(f"{_PREFIX}model.{child}." for child, _ in language_model.named_children())
    if not any(key.startswith(text_only) for key in weights):
        return {}
    names = {module: name for name, module in model.named_modules()}
    return {names[language_model]: "model", names[model.get_output_embeddings()]: "lm_head"}


def _with_prefix(name: str, prefixes: dict[str, str]) -> str | None:
    """Return the name with its prefix replaced, or None if it has none of them."""
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


def _spell_out_targets(config: Any, renamed: dict[str, str], modules: dict[str, Any]) -> None:
    """Replace each of the config's patterns by the full names, in this model, of what it matched in training.

    `renamed` maps a module's name in the saved adapter to this model's own name for it.
    """

    def ending_in(suffixes: list[str] | None) -> dict[str, str]:
        endings = tuple(f".{suffix}" for suffix in suffixes or ())
        return {saved: own for saved, own in renamed.items() if f".{saved}".endswith(endings)}

    layers = {
        saved: own for saved, own in renamed.items() if own in modules and check_target_module_exists(config, saved)
    }
    parameters = ending_in(config.target_parameters)
    for option in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, option) or {}
        matched = {own: get_pattern_key(patterns, saved) for saved, own in (layers | parameters).items()}
        setattr(config, option, {own: patterns[key] for own, key in matched.items() if key in patterns})
    config.target_modules = set(layers.values())
    config.target_parameters = list(parameters.values()) or None
    config.modules_to_save = list(ending_in(config.modules_to_save).values()) or None
    config.exclude_modules = None
    config.layers_to_transform = None
    config.layers_pattern = None
