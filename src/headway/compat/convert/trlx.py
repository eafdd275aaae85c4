"""trlX's PPO. Its batch sizes are for each process, and its steps are updates."""

from __future__ import annotations

from headway.compat.convert.conversion import Conversion, as_list
from headway.errors import InputError


def trlx(sheet: Conversion) -> None:
    if "ppo" not in (method := sheet.get("method.name", str, "ppoconfig")).lower():
        raise InputError(f"This trlX job uses {method}. Only PPO can be converted.")
    sheet.put("algorithm.name", "ppo")
    sheet.require("model", sheet.get("model.model_path"), "MODEL", "name the model.")
    sheet.carry("tokenizer", "tokenizer.tokenizer_path")
    sheet.require("data", None, "prompts.jsonl", "save the prompts that your script passes to trlx.train.")
    reward = [{"use": "rewards.py:reward_fn", "dialect": "trlx"}]
    sheet.require("rewards", None, reward, "move reward_fn to rewards.py. Put any stop_sequences in sampling.stop.")
    sheet.put("group_size", 1)
    rollouts = sheet.get("method.num_rollouts", int, 128)
    sheet.put("prompts_per_step", rollouts * sheet.devices())
    minibatches = max(1, rollouts // max(1, sheet.get("train.batch_size", int, 32)))
    sheet.put("algorithm.minibatches", minibatches)
    updates = minibatches * sheet.carry("algorithm.epochs", "method.ppo_epochs", int, 4)
    sheet.put(
        "steps",
        min(sheet.get("train.epochs", int, 100), -(-sheet.get("train.total_steps", int, 10_000) // max(1, updates))),
    )
    sheet.carry("seed", "train.seed", int)
    sheet.carry("out", "train.checkpoint_dir")
    sheet.trackers("train.tracker", "train.project_name", "train.run_name")

    new = sheet.carry("sampling.max_new_tokens", "method.gen_kwargs.max_new_tokens", int, 40)
    sheet.put("max_prompt_tokens", sheet.get("train.seq_length", int, 1024) - new)
    sheet.put("long_prompts", sheet.choose("tokenizer.truncation_side", {"left": "truncate"}, "left"))
    sheet.carry("sampling.temperature", "method.gen_kwargs.temperature", float)
    sheet.carry("sampling.top_k", "method.gen_kwargs.top_k", int)
    sheet.carry("sampling.top_p", "method.gen_kwargs.top_p", float)

    sheet.put("lora.rank", 0)
    sheet.put("train_layers", layers if (layers := sheet.get("model.num_layers_unfrozen", int, -1)) > 0 else None)
    lr = sheet.carry("optimizer.lr", "optimizer.kwargs.lr", float, 3e-5)
    sheet.carry("critic.lr", "optimizer.kwargs.lr", float, 3e-5)  # one optimizer serves both
    sheet.carry("optimizer.betas", "optimizer.kwargs.betas", lambda betas: list(map(float, as_list(betas))))
    sheet.carry("optimizer.eps", "optimizer.kwargs.eps", float)
    sheet.carry("optimizer.weight_decay", "optimizer.kwargs.weight_decay", float)
    sheet.carry("optimizer.max_grad_norm", "train.gradient_clipping gradient_clipping", float)
    schedule = sheet.choose("scheduler.name", {"cosine_annealing": "cosine", "linear": "linear"}, "cosine_annealing")
    floor = min(1.0, sheet.get("scheduler.kwargs.eta_min", float, lr) / lr) if lr else 1.0
    sheet.put("optimizer.schedule", "constant" if floor == 1 else schedule)
    sheet.put("optimizer.final_lr_share", floor if floor < 1 else None)

    sheet.carry("algorithm.gamma", "method.gamma", float, 1.0)
    sheet.carry("algorithm.lam", "method.lam", float, 0.95)
    for side in ("low", "high"):
        sheet.carry(f"algorithm.clip_{side}", "method.cliprange", float, 0.2)
    sheet.carry("algorithm.reward_clip", "method.cliprange_reward", float, 10.0)
    scale = sheet.get("method.scale_reward")
    sheet.put(
        "algorithm.reward_scale",
        (sheet.get("method.ref_std", float) or "running") if scale == "ref" else scale if scale == "running" else None,
    )
    sheet.get("method.ref_mean")  # trlX never subtracts it
    sheet.carry("critic.clip", "method.cliprange_value", float, 0.2)
    sheet.carry("critic.weight", "method.vf_coef", float, 1.0)
    if sheet.carry("kl.coef", "method.init_kl_coef", float, 0.001) and sheet.carry("kl.target", "method.target", float):
        sheet.carry("kl.horizon", "method.horizon", int, 10_000)
