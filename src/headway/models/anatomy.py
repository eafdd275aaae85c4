"""Find the parts of a transformers model: its language model, that one's layers, and its encoders for other media."""

from __future__ import annotations

from typing import Any

from torch import nn

# What a config's `layer_types` may hold.
LAYERS_WITH_ATTENTION = ("full_attention", "sliding_attention", "hybrid")
LAYERS_WITHOUT_ATTENTION = ("linear_attention", "conv", "mlp", "moe")


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config and model.get_decoder() is not model.base_model


def language_model_of(model: Any) -> Any:
    """Return the part of a multimodal model that reads token embeddings. A text model is returned whole."""
    return model.get_decoder() if is_multimodal(model) else model


def encoder_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Return the parameters that text never passes through: the vision tower's, its projector's and their like."""
    if not is_multimodal(model):
        return {}
    text_parts = language_model_of(model), model.get_output_embeddings()
    for_text = {id(parameter) for part in text_parts if part is not None for parameter in part.parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in for_text}


def vision_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Return those of `encoder_parameters` that a picture passes through."""
    return {name: parameter for name, parameter in encoder_parameters(model).items() if "audio" not in name}


def encoder_modules(model: Any) -> set[nn.Module]:
    """Return the modules that hold nothing but `encoder_parameters`."""
    own = {id(parameter) for parameter in encoder_parameters(model).values()}
    if not own:
        return set()
    held = {module: {id(parameter) for parameter in module.parameters()} for module in model.modules()}
    return {module for module, parameters in held.items() if parameters and parameters <= own}


def blocks_of(model: Any) -> nn.ModuleList:
    """Return the language model's stack of layers: its list that holds the most parameters."""
    lists = (module for module in language_model_of(model).modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=nn.ModuleList())


def encoder_blocks(model: Any) -> list[nn.Module]:
    """Return the layers of the vision tower, and of any other encoder."""
    inside = encoder_modules(model)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and module in inside]
    return [block for blocks in lists for block in blocks]


def has_experts(module: nn.Module) -> bool:
    return any("experts" in name for name, _ in module.named_parameters())
