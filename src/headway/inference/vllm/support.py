"""What vLLM cannot do, found before any server starts."""

from __future__ import annotations

from headway.config.config import Config
from headway.config.tables import names_experts
from headway.errors import InputError
from headway.model_ref import ModelRef

MAX_STOP_STRINGS = 4  # unless the server was started with another VLLM_MAX_STOP_STRINGS
# For other mixtures, vLLM expects an adapter to have matrices for each expert, and PEFT writes them fused.
_TAKES_FUSED_EXPERTS = ("gpt_oss", "qwen3_5_moe", "qwen3_vl_moe")


def refuse_unsupported(config: Config, policy: ModelRef, *, on_gpus: bool) -> None:
    """Raise InputError for a run that vLLM could not sample for.

    `on_gpus` says whether the servers that headway starts would run on GPUs.
    """
    sampler = config.sampler
    instead = 'or use sampler = "builtin"'
    if config.max_lag and config.sampler_renormalises:
        raise InputError(
            "max_lag needs vLLM's log-probs over the whole vocabulary, which it gives only at temperature 1 or without "
            "top_p, top_k and repetition_penalty. Remove one of them."
        )
    if config.images.train_encoder:
        raise InputError(f"vLLM would sample with the vision tower as it was. Remove images.train_encoder, {instead}.")
    takes_experts = policy.root.model_type in _TAKES_FUSED_EXPERTS
    if variants := [name for name in policy.variants if not (name == "target_parameters" and takes_experts)]:
        raise InputError(
            f"vLLM cannot load the adapter {policy.name}, which has {' and '.join(variants)}. "
            f"Merge it into its base and train a new one, {instead}."
        )
    if config.lora.rank and not policy.base:
        for option in ("use_dora", "modules_to_save"):
            if getattr(config.lora, option):
                raise InputError(f"vLLM cannot load an adapter with lora.{option}. Remove that, {instead}.")
        experts = {target.rpartition(".")[2] for target in config.lora.targets if names_experts(target)}
        if experts and not takes_experts:
            raise InputError(
                f"vLLM cannot load LoRA for the fused experts of a {policy.model_type} model. "
                f"Remove them from lora.targets, {instead}."
            )
        if experts and "experts" not in experts and len(experts) < 2:
            raise InputError(f'vLLM needs LoRA on both of the experts\' matrices. Name them as "experts", {instead}.')
    uses_lora = config.lora.rank or policy.base
    if not uses_lora or sampler.urls:
        return
    if on_gpus and config.dtype == "float32" and not any(flag.startswith("--dtype") for flag in sampler.args):
        raise InputError(f'On a GPU, vLLM has no LoRA in float32. Set dtype = "bfloat16", {instead}.')
    if policy.root.model_type == "gpt2" and not any(flag.startswith("--model-impl") for flag in sampler.args):
        raise InputError(f"vLLM has no LoRA for GPT-2. Set lora.rank = 0, {instead}.")


def warnings_for(config: Config) -> list[str]:
    """Return a warning for each thing that vLLM may do differently from what these settings ask."""
    found = []
    if config.sampler.urls and len(config.sampling.stop) > MAX_STOP_STRINGS:
        found.append(
            f"vLLM takes {MAX_STOP_STRINGS} stop strings, unless your servers were started with "
            f"VLLM_MAX_STOP_STRINGS={len(config.sampling.stop)}."
        )
    if config.sampler_renormalises and config.algorithm.importance_cap:
        found.append(
            "At a temperature other than 1, vLLM's log-probs are from after top_p, top_k and repetition_penalty, so "
            "they cannot be compared with the learner's. There is no importance weight and no sampler_gap."
        )
    return found
