"""verl, and TinyZero, an early fork of it. Their batch sizes count prompts, over all devices."""

from __future__ import annotations

from headway.compat.convert.conversion import Conversion, as_flag, as_list
from headway.errors import InputError

_ACTOR, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{part}." for part in ("actor", "rollout", "model"))
_ESTIMATORS = {"gae": "ppo", "grpo": "grpo", "rloo": "grpo", "reinforce_plus_plus": "reinforce++"}
_AGGREGATIONS = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum-norm": "constant"}
_ESTIMATES = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}


def verl(sheet: Conversion) -> None:
    tiny = sheet.peer == "TinyZero"
    sheet.require("model", sheet.get(f"{_MODEL}path"), "MODEL", "name the model.")
    files = sheet.get("data.train_files", as_list, [])
    sheet.require(
        "data", dict.fromkeys(files, 1) if len(files) > 1 else "".join(files), "train.parquet", "name the data."
    )
    sheet.put("data_dialect", "tinyzero" if tiny else None)
    sheet.carry("prompt_column", "data.prompt_key")
    _reward(sheet, tiny)
    prompts = sheet.carry("prompts_per_step", "data.train_batch_size", int, 1024)
    sheet.carry("group_size", f"{_ROLLOUT}n", int, 1)
    if not sheet.carry("steps", "trainer.total_training_steps", int):
        sheet.carry("epochs", "trainer.total_epochs", float, 30.0)
    sheet.carry("out", "trainer.default_local_dir")
    sheet.trackers("trainer.logger", "trainer.project_name", "trainer.experiment_name")
    sheet.carry("max_prompt_tokens", "data.max_prompt_length", int, 512)
    sheet.put(
        "long_prompts",
        "skip" if sheet.get("data.filter_overlong_prompts", as_flag) else "error" if tiny else "truncate",
    )
    if held_out := sheet.get("data.val_files", as_list):
        sheet.put("eval.data", dict.fromkeys(held_out, 1) if len(held_out) > 1 else held_out[0])
        sheet.put("eval.every", every if (every := sheet.get("trainer.test_freq", int) or 0) > 0 else None)
    if gpus := sheet.get("trainer.n_gpus_per_node", lambda n: int(n) if str(n).isdecimal() else 0):
        nodes = sheet.get("trainer.nnodes", str, "1")
        sheet.to_do += [f"cluster: it ran on {nodes} nodes of {gpus} GPUs. For several, set cluster.ray."] * (
            nodes != "1"
        )
    sheet.carry("sampling.max_new_tokens", "data.max_response_length", int, 512)
    sheet.carry("sampling.temperature", f"{_ROLLOUT}temperature", float)
    sheet.carry("sampling.top_p", f"{_ROLLOUT}top_p", float)
    sheet.carry("sampling.top_k", f"{_ROLLOUT}top_k", lambda k: max(0, int(k)))
    if sheet.carry("lora.rank", f"{_MODEL}lora_rank", int, 0):
        sheet.carry("lora.alpha", f"{_MODEL}lora_alpha", float, 16.0)
    sheet.carry("optimizer.lr", f"{_ACTOR}optim.lr", float, 1e-6)
    sheet.carry("optimizer.warmup_steps", f"{_ACTOR}optim.lr_warmup_steps", lambda n: max(0, int(n)))
    sheet.carry("optimizer.warmup_share", f"{_ACTOR}optim.lr_warmup_steps_ratio", float)
    sheet.carry("optimizer.weight_decay", f"{_ACTOR}optim.weight_decay", float, 0.01)
    sheet.carry("optimizer.max_grad_norm", f"{_ACTOR}grad_clip", float)
    if (each := sheet.get(f"{_ACTOR}ppo_mini_batch_size", int, 256)) < 1:
        raise InputError("ppo_mini_batch_size should be above 0.")
    sheet.put("algorithm.minibatches", max(1, prompts // each))
    _algorithm(sheet, tiny)
    _kl(sheet, tiny)


def _reward(sheet: Conversion, tiny: bool) -> None:
    path, name = (
        sheet.get(f"reward.custom_reward_function.{key} custom_reward_function.{key}") for key in ("path", "name")
    )
    reward = {"use": f"{path or 'reward.py'}:{name or 'compute_score'}", "dialect": "tinyzero" if tiny else "verl"}
    what = "copy the scorer for your data_source from verl/utils/reward_score/ to reward.py."
    sheet.require("rewards", path and [reward], [reward], what)


def _algorithm(sheet: Conversion, tiny: bool) -> None:
    sheet.put("algorithm.name", name := sheet.choose("algorithm.adv_estimator", _ESTIMATORS, "gae"))
    if sheet.get("algorithm.adv_estimator") == "rloo":
        sheet.put("algorithm.advantage", "rloo")
    elif name == "grpo":
        sheet.put(
            "algorithm.scale", "group" if sheet.get("algorithm.norm_adv_by_std_in_grpo", as_flag, True) else "none"
        )
    else:
        sheet.carry("algorithm.gamma", "algorithm.gamma", float)
    if name == "ppo":
        sheet.carry("algorithm.lam", "algorithm.lam", float, 1.0)
        sheet.require("critic.model", sheet.get(f"critic.model.path {_MODEL}path"), "MODEL", "name the critic.")
        sheet.carry("critic.lr", "critic.optim.lr", float, 1e-5)
        sheet.carry("critic.clip", "critic.cliprange_value", float, 0.5)
        sheet.carry("critic.head_start", "trainer.critic_warmup", int)
    if not tiny:  # whose update loop ignores it
        sheet.carry("algorithm.epochs", f"{_ACTOR}ppo_epochs", int)
        sheet.carry("algorithm.dual_clip", f"{_ACTOR}clip_ratio_c", float, 3.0)
    for side in ("low", "high"):
        sheet.carry(f"algorithm.clip_{side}", f"{_ACTOR}clip_ratio_{side} {_ACTOR}clip_ratio", float, 0.2)
    sheet.put("algorithm.aggregation", sheet.choose(f"{_ACTOR}loss_agg_mode", _AGGREGATIONS, "token-mean"))
    sheet.carry("algorithm.entropy_bonus", f"{_ACTOR}entropy_coeff", float, 0.001 if tiny else 0.0)
    if sheet.get("algorithm.filter_groups.enable", as_flag):
        sheet.put(
            "algorithm.resample", max(1, (sheet.get("algorithm.filter_groups.max_num_gen_batches", int) or 10) - 1)
        )


def _kl(sheet: Conversion, tiny: bool) -> None:
    in_reward = sheet.get("algorithm.use_kl_in_reward", as_flag, tiny)
    if sheet.get(f"{_ACTOR}use_kl_loss", as_flag):
        sheet.put("kl.place", "loss")
        sheet.carry("kl.coef", f"{_ACTOR}kl_loss_coef", float, 0.001)
        sheet.put("kl.estimator", sheet.choose(f"{_ACTOR}kl_loss_type", _ESTIMATES, "low_var_kl"))
        if in_reward and not tiny:
            sheet.unsupported["algorithm.use_kl_in_reward"] = "KL goes in one place, here the loss"
    elif in_reward:
        sheet.put("kl.place", "reward")
        sheet.carry("kl.coef", "algorithm.kl_ctrl.kl_coef", float, 0.001)
        sheet.put("kl.estimator", sheet.choose("algorithm.kl_penalty", _ESTIMATES, "kl"))
