"""Load a model as a PolicyModel, with the right parameters trained in float32 and the rest frozen."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from headway.config.config import Config
from headway.errors import InputError
from headway.model_ref import ModelRef
from headway.models import adapters, hub_kernels, new_adapter, saved_adapter
from headway.models.anatomy import blocks_of, encoder_parameters, vision_parameters
from headway.models.devices import is_out_of_memory
from headway.models.policy import PolicyModel
from headway.utils.text import summarize


def stay_quiet() -> None:
    """Turn off transformers' progress bars."""
    transformers.logging.disable_progress_bar()


def load(
    model_ref: ModelRef, config: Config, device: torch.device, dtype: torch.dtype | None, *, trunk: bool = False
) -> PolicyModel:
    """Load a model for training. On the meta device only its shape is read. A `trunk` needs no output layer.

    With no dtype its weights stay as they are stored, mapped from their files, until they are sharded.
    """
    all_trained = not (config.lora.rank or config.train_layers or model_ref.base)
    load_dtype = torch.float32 if all_trained and dtype else dtype
    model = _load_base(model_ref.root, config, device, load_dtype, trunk)
    first = _first_trained_layer(model, config)
    if config.images.train_encoder and config.train_layers:
        raise InputError(
            "train_layers freezes all below the top layers, the vision tower too. Remove it, or images.train_encoder."
        )
    adapter = None
    if model_ref.base:
        adapter = _continue_adapter(model, model_ref, config)
    elif config.lora.rank:
        adapter = new_adapter.add(model, config.lora, first, with_encoder=config.images.train_encoder)
    elif getattr(model, "is_quantized", False):
        raise InputError(
            f"{model_ref.name} is a quantized checkpoint, whose own weights cannot be trained. "
            "Set lora.rank above 0, or use the checkpoint that it was made from."
        )
    elif config.train_layers:
        _freeze_below(model, first)
    if adapter:
        adapter.peft_config["default"].revision = model_ref.root.revision
    _freeze_encoder(model, dtype, keep_vision=config.images.train_encoder)
    if config.images.train_encoder and not any(p.requires_grad for p in vision_parameters(model).values()):
        lack = "adapts no part of the vision tower" if model_ref.base else "has no vision tower"
        raise InputError(f"images.train_encoder is set, but {model_ref.name} {lack}. Remove that setting.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(
            f"{model_ref.name} adapts only the vision tower, which stays frozen, so nothing would be trained. "
            "Set images.train_encoder, or merge it into its base and train that."
        )
    if trunk:
        head = model.get_output_embeddings()
        if head is not None and not _is_tied(model):
            head.requires_grad_(False)
    adapters.prepare(model)
    for parameter in model.parameters():
        if parameter.requires_grad and dtype:
            parameter.data = parameter.data.float()
    return PolicyModel(model, adapter, dtype or model.dtype)


def load_frozen(model_ref: ModelRef, config: Config, device: torch.device, dtype: torch.dtype) -> PolicyModel:
    """Load a model, or an adapter on its base, only to sample from it."""
    model = _load_base(model_ref.root, config, device, dtype, trunk=False)
    adapter = _continue_adapter(model, model_ref, config) if model_ref.base else None
    adapters.prepare(model)
    return PolicyModel(model.requires_grad_(False), adapter, dtype)


def _load_base(
    model_ref: ModelRef, config: Config, device: torch.device, dtype: torch.dtype | None, trunk: bool
) -> Any:
    hub_kernels.switch_off()
    options: dict[str, Any] = {"dtype": dtype or "auto", "trust_remote_code": config.trust_remote_code}
    if config.quantize and device.type != "meta":
        if importlib.util.find_spec("bitsandbytes") is None:
            raise InputError('quantize = "4bit" needs bitsandbytes. Install it with `pip install bitsandbytes`.')
        with hub_kernels.hidden():
            importlib.import_module("bitsandbytes")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    try:
        model_config = model_ref.load(AutoConfig, trust_remote_code=config.trust_remote_code)
        if getattr(model_config.get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # the fused kernels leave the cap out
        if getattr(model_config, "is_encoder_decoder", False):
            raise InputError(
                f"{model_ref.name} is an encoder-decoder model, and only a causal language model can be trained. "
                "Use a decoder-only model."
            )
        auto_class = _auto_class(model_config, config.trust_remote_code)
        if device.type == "meta":
            with device:
                return auto_class.from_config(model_config, **options)
        options |= {"device_map": device, "output_loading_info": True}
        model, report = model_ref.load(auto_class, **options)
        if _lacks_only_its_encoder(model, report["missing_keys"]):
            del model
            model, report = model_ref.load(AutoModelForCausalLM, **options)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        raise InputError(f"{model_ref.name} cannot be loaded as a causal language model. {summarize(error)}") from None
    missing = sorted(key for key in report["missing_keys"] if not (trunk and key.startswith("lm_head")))
    if missing:
        raise InputError(
            f"{model_ref.name} lacks {len(missing)} of a causal language model's weights, such as {missing[0]}. "
            "They would be random. Give a complete text-generation model."
        )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would switch to a kernel with no gradient
            module.support_avx512bf16_for_cpu = False
    if dtype:
        detach_from_files(model)
    return model


def _auto_class(model_config: Any, trust_remote_code: bool) -> Any:
    """Return the auto class that loads a checkpoint as its own class, and so under its own names.

    For some multimodal checkpoints, AutoModelForCausalLM would give only the language model, under other names.
    """
    kind = type(model_config)
    own_code = (getattr(model_config, "auto_map", None) or {}) if trust_remote_code else {}
    if "AutoModelForCausalLM" in own_code:
        return AutoModelForCausalLM
    if "AutoModelForImageTextToText" in own_code:
        return AutoModelForImageTextToText
    if kind not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForCausalLM
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    if causal and causal.__name__ in (model_config.architectures or ()):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _lacks_only_its_encoder(model: Any, missing: set[str]) -> bool:
    """Return whether a checkpoint was stripped of its vision tower, and its language model has a class of its own."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    return bool(missing) and causal not in (None, type(model)) and set(missing) <= encoder_parameters(model).keys()


def detach_from_files(model: nn.Module) -> None:
    """Copy the weights that are still mapped from their files, where overwriting a file would change them in use."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _first_trained_layer(model: Any, config: Config) -> int:
    layers = len(blocks_of(model))
    if (config.train_layers or 0) > layers:
        raise InputError(f"train_layers is {config.train_layers}, but the model has {layers} layers. Lower it.")
    return layers - (config.train_layers or layers)


def _continue_adapter(model: Any, model_ref: ModelRef, config: Config) -> Any:
    if not config.lora.rank or config.train_layers:
        raise InputError(
            f"{model_ref.name} is an adapter, which can only be trained on as it is. For lora.rank = 0 or "
            "train_layers, start from a merged model: `headway export RUN OUT --merge`."
        )
    return saved_adapter.load(model, model_ref)


def _freeze_below(model: Any, first: int) -> None:
    """Freeze the embeddings (with a tied output layer) and the lower layers. The final norm and an untied one train."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for module in (*blocks_of(model)[:first], *embeddings):
        module.requires_grad_(False)


def _freeze_encoder(model: Any, dtype: torch.dtype | None, *, keep_vision: bool) -> None:
    """Freeze the encoders and their projectors, and hold them in the compute precision.

    That includes any part of a loaded adapter in them. All else follows from `requires_grad`.
    """
    kept = vision_parameters(model) if keep_vision else {}
    for name, parameter in encoder_parameters(model).items():
        if name in kept:
            continue
        parameter.requires_grad_(False)
        if dtype and parameter.dtype == torch.float32:
            parameter.data = parameter.data.to(dtype)


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight
