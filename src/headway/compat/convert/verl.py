"""verl, and TinyZero, an early fork of it. Their batch sizes count prompts, over all devices."""

from __future__ import annotations

from headway.compat.convert.conversion import Conversion, as_data, as_flag, as_list
from headway.errors import InputError

_ACTOR = "actor_rollout_ref.actor."
_ROLLOUT = "actor_rollout_ref.rollout."
_MODEL = "actor_rollout_ref.model."
_ALGORITHMS = {"gae": "ppo", "grpo": "grpo", "rloo": "grpo", "reinforce_plus_plus": "reinforce++"}
_AGGREGATIONS = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum-norm": "constant"}
_KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}


def verl(conversion: Conversion) -> None:
    """Convert the overrides of a verl or TinyZero launch script."""
    tinyzero = conversion.peer == "TinyZero"
    conversion.require("model", conversion.get(f"{_MODEL}path"), "MODEL", "name the model.")
    files = conversion.get("data.train_files", as_list, [])
    conversion.require("data", as_data(files), "train.parquet", "name the data.")
    conversion.put("data_dialect", "tinyzero" if tinyzero else None)
    conversion.carry("prompt_column", "data.prompt_key")
    _reward(conversion, tinyzero)
    prompts = conversion.carry("prompts_per_step", "data.train_batch_size", int, 1024)
    conversion.carry("group_size", f"{_ROLLOUT}n", int, 1)
    steps = conversion.carry("steps", "trainer.total_training_steps", int)
    if not steps:
        conversion.carry("epochs", "trainer.total_epochs", float, 30.0)
    conversion.carry("out", "trainer.default_local_dir")
    conversion.trackers("trainer.logger", "trainer.project_name", "trainer.experiment_name")
    conversion.carry("max_prompt_tokens", "data.max_prompt_length", int, 512)
    if conversion.get("data.filter_overlong_prompts", as_flag):
        conversion.put("long_prompts", "skip")
    else:
        conversion.put("long_prompts", "error" if tinyzero else "truncate")
    _evaluation(conversion)
    _cluster(conversion)
    _sampling(conversion)
    _optimizer(conversion)
    minibatch_size = conversion.get(f"{_ACTOR}ppo_mini_batch_size", int, 256)
    if minibatch_size < 1:
        raise InputError("ppo_mini_batch_size should be above 0.")
    conversion.put("algorithm.minibatches", max(1, prompts // minibatch_size))
    _algorithm(conversion, tinyzero)
    _kl(conversion, tinyzero)


def _evaluation(conversion: Conversion) -> None:
    if held_out := conversion.get("data.val_files", as_list):
        conversion.put("eval.data", as_data(held_out))
        every = conversion.get("trainer.test_freq", int) or 0
        conversion.put("eval.every", every if every > 0 else None)


def _cluster(conversion: Conversion) -> None:
    if gpus := conversion.get("trainer.n_gpus_per_node", lambda n: int(n) if str(n).isdecimal() else 0):
        nodes = conversion.get("trainer.nnodes", str, "1")
        if nodes != "1":
            conversion.to_do.append(f"cluster: it ran on {nodes} nodes of {gpus} GPUs. For several, set cluster.ray.")


def _sampling(conversion: Conversion) -> None:
    conversion.carry("sampling.max_new_tokens", "data.max_response_length", int, 512)
    conversion.carry("sampling.temperature", f"{_ROLLOUT}temperature", float)
    conversion.carry("sampling.top_p", f"{_ROLLOUT}top_p", float)
    conversion.carry("sampling.top_k", f"{_ROLLOUT}top_k", lambda k: max(0, int(k)))


def _optimizer(conversion: Conversion) -> None:
    lora_rank = conversion.carry("lora.rank", f"{_MODEL}lora_rank", int, 0)
    if lora_rank:
        conversion.carry("lora.alpha", f"{_MODEL}lora_alpha", float, 16.0)
    conversion.carry("optimizer.lr", f"{_ACTOR}optim.lr", float, 1e-6)
    conversion.carry("optimizer.warmup_steps", f"{_ACTOR}optim.lr_warmup_steps", lambda n: max(0, int(n)))
    conversion.carry("optimizer.warmup_share", f"{_ACTOR}optim.lr_warmup_steps_ratio", float)
    conversion.carry("optimizer.weight_decay", f"{_ACTOR}optim.weight_decay", float, 0.01)
    conversion.carry("optimizer.max_grad_norm", f"{_ACTOR}grad_clip", float)


def _reward(conversion: Conversion, tinyzero: bool) -> None:
    path = conversion.get("reward.custom_reward_function.path custom_reward_function.path")
    name = conversion.get("reward.custom_reward_function.name custom_reward_function.name")
    reward = {"use": f"{path or 'reward.py'}:{name or 'compute_score'}", "dialect": "tinyzero" if tinyzero else "verl"}
    what = "copy the scorer for your data_source from verl/utils/reward_score/ to reward.py."
    conversion.require("rewards", [reward] if path else None, [reward], what)


def _algorithm(conversion: Conversion, tinyzero: bool) -> None:
    name = conversion.choose("algorithm.adv_estimator", _ALGORITHMS, "gae")
    conversion.put("algorithm.name", name)
    if conversion.get("algorithm.adv_estimator") == "rloo":
        conversion.put("algorithm.advantage", "rloo")
    elif name == "grpo":
        normalize = conversion.get("algorithm.norm_adv_by_std_in_grpo", as_flag, True)
        conversion.put("algorithm.scale", "group" if normalize else "none")
    else:
        conversion.carry("algorithm.gamma", "algorithm.gamma", float)
    if name == "ppo":
        conversion.carry("algorithm.lam", "algorithm.lam", float, 1.0)
        conversion.require(
            "critic.model", conversion.get(f"critic.model.path {_MODEL}path"), "MODEL", "name the critic."
        )
        conversion.carry("critic.lr", "critic.optim.lr", float, 1e-5)
        conversion.carry("critic.clip", "critic.cliprange_value", float, 0.5)
        conversion.carry("critic.head_start", "trainer.critic_warmup", int)
    if not tinyzero:  # TinyZero's update loop ignores these
        conversion.carry("algorithm.epochs", f"{_ACTOR}ppo_epochs", int)
        conversion.carry("algorithm.dual_clip", f"{_ACTOR}clip_ratio_c", float, 3.0)
    for side in ("low", "high"):
        conversion.carry(f"algorithm.clip_{side}", f"{_ACTOR}clip_ratio_{side} {_ACTOR}clip_ratio", float, 0.2)
    conversion.put("algorithm.aggregation", conversion.choose(f"{_ACTOR}loss_agg_mode", _AGGREGATIONS, "token-mean"))
    conversion.carry("algorithm.entropy_bonus", f"{_ACTOR}entropy_coeff", float, 0.001 if tinyzero else 0.0)
    if conversion.get("algorithm.filter_groups.enable", as_flag):
        batches = conversion.get("algorithm.filter_groups.max_num_gen_batches", int) or 10
        conversion.put("algorithm.resample", max(1, batches - 1))  # the first batch is no resampling


def _kl(conversion: Conversion, tinyzero: bool) -> None:
    in_reward = conversion.get("algorithm.use_kl_in_reward", as_flag, tinyzero)
    if conversion.get(f"{_ACTOR}use_kl_loss", as_flag):
        conversion.put("kl.place", "loss")
        conversion.carry("kl.coef", f"{_ACTOR}kl_loss_coef", float, 0.001)
        conversion.put("kl.estimator", conversion.choose(f"{_ACTOR}kl_loss_type", _KL_ESTIMATORS, "low_var_kl"))
        if in_reward and not tinyzero:
            conversion.unsupported["algorithm.use_kl_in_reward"] = "KL goes in one place, here the loss"
    elif in_reward:
        conversion.put("kl.place", "reward")
        conversion.carry("kl.coef", "algorithm.kl_ctrl.kl_coef", float, 0.001)
        conversion.put("kl.estimator", conversion.choose("algorithm.kl_penalty", _KL_ESTIMATORS, "kl"))
