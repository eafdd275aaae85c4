"""What vLLM cannot do, found before any server starts."""

from __future__ import annotations

from headway.config.config import Config
from headway.errors import InputError
from headway.model_ref import ModelRef

MAX_STOP_STRINGS = 4  # unless the server was started with another VLLM_MAX_STOP_STRINGS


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
    if policy.variants:
        raise InputError(
            f"vLLM cannot load the adapter {policy.name}, which has {' and '.join(policy.variants)}. "
            f"Merge it into its base and train a new one, {instead}."
        )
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
