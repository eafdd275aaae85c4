"""TRL's GRPO, and ms-swift, which builds on it with other defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from headway.compat.convert.conversion import Conversion, as_data, as_flag, as_list, divide_up
from headway.errors import InputError

_LOSSES = {"dapo": "token", "bnpo": "token", "grpo": "sequence", "dr_grpo": "constant", "cispo": "token"}
_SWIFT_REWARDS = {"accuracy": "math", "math": "math", "format": "format"}
_SWIFT_ONLY_REWARDS = (":cosine", ":repetition", ":soft_overlong", ":react_format", ":toolbench")
_FILES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".gz")
SWIFT_FLAGS = """vllm_tensor_parallel_size vllm_gpu_memory_utilization offload_optimizer num_generations learning_rate
max_completion_length gradient_accumulation_steps per_device_train_batch_size num_train_epochs num_iterations
repetition_penalty external_plugins reward_weights reward_funcs save_total_limit temperature""".split()


@dataclass(frozen=True, slots=True, kw_only=True)
class _Defaults:
    """The defaults on which TRL and ms-swift differ, under their own names."""

    per_device_train_batch_size: int
    beta: float
    loss_type: str
    max_completion_length: int
    temperature: float
    learning_rate: float
    lr_scheduler_type: str
    weight_decay: float
    adam_beta2: float


def trl(conversion: Conversion) -> None:
    """Convert the YAML settings of a TRL GRPO job."""
    conversion.require("model", conversion.get("model_name_or_path model"), "MODEL", "name the model.")
    if data := conversion.get("dataset_name"):
        subset = conversion.get("dataset_config")
        data = _data(f"{data}:{subset}" if subset else data)
    conversion.require("data", data, "train.jsonl", "name the data.")
    names = conversion.get("reward_funcs", as_list, [])
    rewards = [{"use": _function(name)} for name in names]
    if reward_model := conversion.get("reward_model_name_or_path"):
        rewards.append({"model": reward_model})
    _rewards(conversion, rewards)
    _lora(conversion, conversion.get("use_peft", as_flag, False), "lora_r", 16)
    defaults = _Defaults(
        per_device_train_batch_size=8,
        beta=0.0,
        loss_type="dapo",
        max_completion_length=512,
        temperature=1.0,
        learning_rate=1e-6,
        lr_scheduler_type="linear",
        weight_decay=0.0,
        adam_beta2=0.999,
    )
    _common(conversion, defaults)
    conversion.carry("max_prompt_tokens", "max_prompt_length", int)


def swift(conversion: Conversion) -> None:
    """Convert the flags of a `swift rlhf` command."""
    kind = conversion.get("rlhf_type", str, "dpo")
    if kind != "grpo":
        raise InputError(f"This is an ms-swift job of the type {kind}. Only --rlhf_type grpo can be converted.")
    conversion.require("model", conversion.get("model"), "MODEL", "name the model.")
    _swift_data(conversion)
    _swift_rewards(conversion)
    lora = conversion.choose("tuner_type train_type", {"lora": True, "full": False}, "lora")
    _lora(conversion, lora, "lora_rank", 8)
    defaults = _Defaults(
        per_device_train_batch_size=1,
        beta=0.04,
        loss_type="grpo",
        max_completion_length=512,
        temperature=0.9,
        learning_rate=1e-4 if lora else 1e-5,
        lr_scheduler_type="cosine",
        weight_decay=0.1,
        adam_beta2=0.95,
    )
    _common(conversion, defaults)
    conversion.carry("max_prompt_tokens", "max_length", int)
    resample = conversion.get("max_resample_times", int, 3) if conversion.get("dynamic_sample", as_flag) else None
    conversion.put("algorithm.resample", resample)
    conversion.put("eval.share", conversion.get("split_dataset_ratio", float) or None)


def _swift_data(conversion: Conversion) -> None:
    names = [_data(name.partition("#")[0]) for name in conversion.get("dataset", as_list, [])]
    conversion.require("data", as_data(names), "train.jsonl", "name the data.")
    if any(name.startswith("hf:") for name in names):
        conversion.to_do.append("data: ms-swift looks names up on ModelScope. Check them on the hub.")
    conversion.put("data_dialect", "swift")
    system = conversion.get("system")
    if system and system.endswith(".txt"):
        conversion.to_do.append(f"system_prompt: paste in the text of {system}.")
        system = None
    conversion.put("system_prompt", system or None)


def _swift_rewards(conversion: Conversion) -> None:
    plugins = conversion.get("external_plugins", as_list, [])
    if len(plugins) > 1:
        conversion.to_do.append("rewards: give each the plugin file that registers it.")
    plugin = plugins[0] if plugins and plugins[0] else "plugin.py"
    rewards = []
    for name in conversion.get("reward_funcs", as_list, []):
        if name in _SWIFT_REWARDS:
            rewards.append({"use": _SWIFT_REWARDS[name]})
            continue
        use = f"{plugin}:{name}"
        rewards.append({"use": use, "dialect": "swift"})
        if use.endswith(_SWIFT_ONLY_REWARDS):
            conversion.to_do.append(f"rewards: {use} is one of ms-swift's own, and works only if that is installed.")
    rewards += [{"model": model} for model in conversion.get("reward_model", as_list, [])]
    _rewards(conversion, rewards)


def _function(name: str) -> str:
    """Return our name for a reward. TRL's scripts take a dotted path, or the bare name of one of their functions."""
    if ":" in name:
        return name
    if "." in name:
        module, _, function = name.rpartition(".")
        return f"{module}:{function}"
    return f"rewards.py:{name}"


def _data(name: str) -> str:
    """Return our name for a data set: a path stays as it is, and anything else is on the hub."""
    return name if name.endswith(_FILES) or name.startswith(("/", ".", "$")) else f"hf:{name}"


def _rewards(conversion: Conversion, rewards: list[Any]) -> None:
    weights = conversion.get("reward_weights", lambda value: [float(weight) for weight in as_list(value)], [])
    for reward, weight in zip(rewards, weights, strict=False):
        reward["weight"] = weight
    conversion.require("rewards", rewards, ["rewards.py:reward"], "name your reward functions.")


def _lora(conversion: Conversion, wanted: bool, rank_name: str, default_rank: int) -> None:
    conversion.put("lora.rank", conversion.get(rank_name, int, default_rank) if wanted else 0)
    if wanted:
        conversion.carry("lora.alpha", "lora_alpha", float, 32.0)
        targets = conversion.get("target_modules lora_target_modules", as_list)
        conversion.put("lora.targets", None if targets == ["all-linear"] else targets)
        conversion.carry("lora.use_rslora", "use_rslora", as_flag)
        conversion.carry("lora.use_dora", "use_dora", as_flag)
        conversion.carry("lora.modules_to_save", "modules_to_save lora_modules_to_save", as_list)


def _common(conversion: Conversion, defaults: _Defaults) -> None:
    """Convert the settings that TRL and ms-swift share."""
    updates_per_step = _batch_sizes(conversion, defaults)
    _run(conversion, updates_per_step)
    _algorithm(conversion, defaults)
    _sampling(conversion, defaults)
    _optimizer(conversion, defaults, updates_per_step)


def _batch_sizes(conversion: Conversion, defaults: _Defaults) -> int:
    """Convert the batch sizes, and return how many updates one step makes.

    Their steps are updates. One of ours samples a batch, and makes all the updates on it.
    """
    group_size = conversion.carry("group_size", "num_generations", int, 8)
    passes: int = conversion.carry("algorithm.epochs", "num_iterations", int, 1)
    accumulation = conversion.get("gradient_accumulation_steps", int, 1)
    per_device = conversion.get("per_device_train_batch_size", int, defaults.per_device_train_batch_size)
    micro_batch = per_device * conversion.devices()
    completions = conversion.get("generation_batch_size", int)
    if not completions:
        micro_batches = conversion.get("steps_per_generation", int) or accumulation
        completions = micro_batch * micro_batches
    if group_size < 1 or completions < 1 or completions % group_size:
        raise InputError(
            f"{completions} replies a step do not make whole groups of {group_size}. Is the number of devices right?"
        )
    conversion.put("prompts_per_step", completions // group_size)
    minibatches: int = max(1, completions // (micro_batch * accumulation))
    conversion.put("algorithm.minibatches", minibatches)
    return minibatches * passes


def _run(conversion: Conversion, updates_per_step: int) -> None:
    max_updates = conversion.get("max_steps", int) or 0
    if max_updates > 0:
        conversion.put("steps", divide_up(max_updates, updates_per_step))
    else:
        conversion.carry("epochs", "num_train_epochs", float, 3.0)
    conversion.carry("out", "output_dir")
    conversion.trackers("report_to", "swanlab_project project", "swanlab_exp_name run_name")
    conversion.carry("seed", "seed", int)
    conversion.carry("dtype", "torch_dtype dtype")
    if conversion.get("bf16", as_flag):
        conversion.put("dtype", "bfloat16")
    elif conversion.get("fp16", as_flag):
        conversion.put("dtype", "float16")
    conversion.carry("checkpoint.keep", "save_total_limit", int)


def _algorithm(conversion: Conversion, defaults: _Defaults) -> None:
    conversion.put("algorithm.aggregation", conversion.choose("loss_type", _LOSSES, defaults.loss_type))
    if conversion.get("loss_type") == "cispo":
        conversion.put("algorithm.loss", "cispo")
        conversion.carry("algorithm.cispo_cap", "epsilon_high", float, 5.0)
    else:
        clip_low = conversion.carry("algorithm.clip_low", "epsilon", float, 0.2)
        conversion.carry("algorithm.clip_high", "epsilon_high", float, clip_low)
    scales = {"group": "group", "true": "group", "batch": "batch", "false": "none", "none": "none"}
    conversion.put("algorithm.scale", conversion.choose("scale_rewards", scales, "group"))
    ratios = {"token": None, "sequence": "sequence"}
    conversion.put("algorithm.ratio", conversion.choose("importance_sampling_level", ratios, "token"))
    conversion.carry("algorithm.overlong_filter", "mask_truncated_completions overlong_filter", as_flag)
    conversion.carry("kl.coef", "beta", float, defaults.beta)


def _sampling(conversion: Conversion, defaults: _Defaults) -> None:
    conversion.carry("sampling.max_new_tokens", "max_completion_length", int, defaults.max_completion_length)
    conversion.carry("sampling.temperature", "temperature", float, defaults.temperature)
    conversion.carry("sampling.top_p", "top_p", float)
    conversion.carry("sampling.top_k", "top_k", lambda k: max(0, int(k)))
    conversion.carry("sampling.repetition_penalty", "repetition_penalty", float)


def _optimizer(conversion: Conversion, defaults: _Defaults, updates_per_step: int) -> None:
    conversion.carry("optimizer.lr", "learning_rate", float, defaults.learning_rate)
    schedules = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
    conversion.put("optimizer.schedule", conversion.choose("lr_scheduler_type", schedules, defaults.lr_scheduler_type))
    conversion.carry("optimizer.warmup_steps", "warmup_steps", lambda n: divide_up(int(n), updates_per_step))
    conversion.carry("optimizer.warmup_share", "warmup_ratio", float)
    conversion.carry("optimizer.weight_decay", "weight_decay", float, defaults.weight_decay)
    beta1 = conversion.get("adam_beta1", float, 0.9)
    beta2 = conversion.get("adam_beta2", float, defaults.adam_beta2)
    conversion.put("optimizer.betas", [beta1, beta2])
    conversion.carry("optimizer.max_grad_norm", "max_grad_norm", float)
