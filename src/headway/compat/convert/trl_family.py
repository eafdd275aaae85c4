"""TRL's GRPO, and ms-swift, which builds on it with other defaults."""

from __future__ import annotations

from typing import Any

from headway.compat.convert.conversion import Conversion, as_flag, as_list
from headway.errors import InputError

_LOSSES = {"dapo": "token", "bnpo": "token", "grpo": "sequence", "dr_grpo": "constant", "cispo": "token"}
_SWIFT_REWARDS = {"accuracy": "math", "math": "math", "format": "format"}
_FILES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".gz")
SWIFT_FLAGS = """vllm_tensor_parallel_size vllm_gpu_memory_utilization offload_optimizer num_generations learning_rate
max_completion_length gradient_accumulation_steps per_device_train_batch_size num_train_epochs num_iterations
repetition_penalty external_plugins reward_weights reward_funcs save_total_limit temperature""".split()


def trl(sheet: Conversion) -> None:
    sheet.require("model", sheet.get("model_name_or_path model"), "MODEL", "name the model.")
    if data := sheet.get("dataset_name"):
        subset = sheet.get("dataset_config")
        data = _data(data + f":{subset}" * bool(subset))
    sheet.require("data", data, "train.jsonl", "name the data.")
    names = sheet.get("reward_funcs", as_list, [])
    rewards = [{"use": _function(name)} for name in names]
    rewards += [{"model": model}] if (model := sheet.get("reward_model_name_or_path")) else []
    _rewards(sheet, rewards)
    _lora(sheet, sheet.get("use_peft", as_flag, False), "lora_r", 16)
    _common(
        sheet,
        {
            "batch": 8,
            "beta": 0.0,
            "loss": "dapo",
            "temperature": 1.0,
            "lr": 1e-6,
            "schedule": "linear",
            "decay": 0.0,
            "beta2": 0.999,
        },
    )
    sheet.carry("max_prompt_tokens", "max_prompt_length", int)


def swift(sheet: Conversion) -> None:
    if (kind := sheet.get("rlhf_type", str, "dpo")) != "grpo":
        raise InputError(f"This is an ms-swift job of the type {kind}. Only --rlhf_type grpo can be converted.")
    sheet.require("model", sheet.get("model"), "MODEL", "name the model.")
    names = [_data(name.partition("#")[0]) for name in sheet.get("dataset", as_list, [])]
    sheet.require(
        "data", dict.fromkeys(names, 1) if len(names) > 1 else "".join(names), "train.jsonl", "name the data."
    )
    sheet.to_do += ["data: ms-swift looks names up on ModelScope. Check them on the hub."] * any(
        n.startswith("hf:") for n in names
    )
    sheet.put("data_dialect", "swift")
    if (system := sheet.get("system")) and system.endswith(".txt"):
        sheet.to_do.append(f"system_prompt: paste in the text of {system}.")
    sheet.put("system_prompt", None if not system or system.endswith(".txt") else system)
    plugins = sheet.get("external_plugins", as_list, [])
    sheet.to_do += ["rewards: give each the plugin file that registers it."] * (len(plugins) > 1)
    rewards = [
        {"use": _SWIFT_REWARDS[name]}
        if name in _SWIFT_REWARDS
        else {"use": f"{''.join(plugins[:1]) or 'plugin.py'}:{name}", "dialect": "swift"}
        for name in sheet.get("reward_funcs", as_list, [])
    ]
    builtin = [
        r["use"]
        for r in rewards
        if r["use"].endswith((":cosine", ":repetition", ":soft_overlong", ":react_format", ":toolbench"))
    ]
    sheet.to_do += [f"rewards: {use} is one of ms-swift's own, and works only if that is installed." for use in builtin]
    _rewards(sheet, rewards + [{"model": model} for model in sheet.get("reward_model", as_list, [])])
    lora = sheet.choose("tuner_type train_type", {"lora": True, "full": False}, "lora")
    _lora(sheet, lora, "lora_rank", 8)
    _common(
        sheet,
        {
            "batch": 1,
            "beta": 0.04,
            "loss": "grpo",
            "temperature": 0.9,
            "lr": 1e-4 if lora else 1e-5,
            "schedule": "cosine",
            "decay": 0.1,
            "beta2": 0.95,
        },
    )
    sheet.carry("max_prompt_tokens", "max_length", int)
    sheet.put(
        "algorithm.resample", sheet.get("max_resample_times", int, 3) if sheet.get("dynamic_sample", as_flag) else None
    )
    sheet.put("eval.share", sheet.get("split_dataset_ratio", float) or None)


def _function(name: str) -> str:
    """TRL's scripts take a dotted path, or the bare name of a function that they define."""
    return name if ":" in name else ":".join(name.rsplit(".", 1)) if "." in name else f"rewards.py:{name}"


def _data(name: str) -> str:
    return name if name.endswith(_FILES) or name.startswith(("/", ".", "$")) else f"hf:{name}"


def _rewards(sheet: Conversion, rewards: list[Any]) -> None:
    for reward, weight in zip(
        rewards, sheet.get("reward_weights", lambda x: list(map(float, as_list(x))), []), strict=False
    ):
        reward["weight"] = weight
    sheet.require("rewards", rewards, ["rewards.py:reward"], "name your reward functions.")


def _lora(sheet: Conversion, wanted: bool, rank: str, default: int) -> None:
    sheet.put("lora.rank", sheet.get(rank, int, default) if wanted else 0)
    if wanted:
        sheet.carry("lora.alpha", "lora_alpha", float, 32.0)
        targets = sheet.get("target_modules lora_target_modules", as_list)
        sheet.put("lora.targets", None if targets == ["all-linear"] else targets)


def _common(sheet: Conversion, default: dict[str, Any]) -> None:
    group, passes = (
        sheet.carry("group_size", "num_generations", int, 8),
        sheet.carry("algorithm.epochs", "num_iterations", int, 1),
    )
    accumulation = sheet.get("gradient_accumulation_steps", int, 1)
    at_once = sheet.get("per_device_train_batch_size", int, default["batch"]) * sheet.devices()
    sampled = sheet.get("generation_batch_size", int) or at_once * (
        sheet.get("steps_per_generation", int) or accumulation
    )
    if group < 1 or sampled < 1 or sampled % group:
        raise InputError(
            f"{sampled} replies a step do not make whole groups of {group}. Is the number of devices right?"
        )
    sheet.put("prompts_per_step", sampled // group)
    sheet.put("algorithm.minibatches", minibatches := max(1, sampled // (at_once * accumulation)))
    updates = minibatches * passes  # their steps are updates, and ours are rounds
    if (steps := sheet.get("max_steps", int) or -1) > 0:
        sheet.put("steps", -(-steps // updates))
    else:
        sheet.carry("epochs", "num_train_epochs", float, 3.0)
    sheet.carry("out", "output_dir")
    sheet.trackers("report_to", "swanlab_project project", "swanlab_exp_name run_name")
    sheet.carry("seed", "seed", int)
    sheet.carry("dtype", "torch_dtype dtype")
    sheet.put("dtype", "bfloat16" if sheet.get("bf16", as_flag) else "float16" if sheet.get("fp16", as_flag) else None)
    sheet.carry("checkpoint.keep", "save_total_limit", int)

    sheet.put("algorithm.aggregation", sheet.choose("loss_type", _LOSSES, default["loss"]))
    if sheet.get("loss_type") == "cispo":
        sheet.put("algorithm.loss", "cispo")
        sheet.carry("algorithm.cispo_cap", "epsilon_high", float, 5.0)
    else:
        sheet.carry(
            "algorithm.clip_high", "epsilon_high", float, sheet.carry("algorithm.clip_low", "epsilon", float, 0.2)
        )
    scales = {"group": "group", "true": "group", "batch": "batch", "false": "none", "none": "none"}
    sheet.put("algorithm.scale", sheet.choose("scale_rewards", scales, "group"))
    sheet.put(
        "algorithm.ratio", sheet.choose("importance_sampling_level", {"token": None, "sequence": "sequence"}, "token")
    )
    sheet.carry("algorithm.overlong_filter", "mask_truncated_completions overlong_filter", as_flag)
    sheet.carry("kl.coef", "beta", float, default["beta"])

    sheet.carry("sampling.max_new_tokens", "max_completion_length", int, 512 if sheet.peer == "ms-swift" else 256)
    sheet.carry("sampling.temperature", "temperature", float, default["temperature"])
    sheet.carry("sampling.top_p", "top_p", float)
    sheet.carry("sampling.top_k", "top_k", lambda k: max(0, int(k)))
    sheet.carry("sampling.repetition_penalty", "repetition_penalty", float)

    sheet.carry("optimizer.lr", "learning_rate", float, default["lr"])
    schedules = {name: name for name in ("linear", "cosine", "constant")} | {"constant_with_warmup": "constant"}
    sheet.put("optimizer.schedule", sheet.choose("lr_scheduler_type", schedules, default["schedule"]))
    sheet.carry("optimizer.warmup_steps", "warmup_steps", lambda n: -(-int(n) // updates))
    sheet.carry("optimizer.warmup_share", "warmup_ratio", float)
    sheet.carry("optimizer.weight_decay", "weight_decay", float, default["decay"])
    sheet.put(
        "optimizer.betas", [sheet.get("adam_beta1", float, 0.9), sheet.get("adam_beta2", float, default["beta2"])]
    )
    sheet.carry("optimizer.max_grad_norm", "max_grad_norm", float)
