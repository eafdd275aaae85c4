"""Which settings can have no effect on a command, and why. Each is warned of, so that none is ignored in silence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from headway.config.config import Config
from headway.config.schema import Table
from headway.config.settings import flatten, validate

# `eval` of a run takes these from the checkpoint's own settings, whatever it is given.
SHAPE = ("lora", "train_layers")
_ONLY_IN_TRAINING = (
    *SHAPE, "out", "steps", "epochs", "prompts_per_step", "shuffle", "seed", "max_lag", "algorithm", "kl", "critic",
    "optimizer", "checkpoint", "trackers", "notify", "eval.every", "deadlines.tracker", "recovery.patience",
    "recovery.max_failed", "memory.micro_batch_tokens", "memory.activation_checkpointing", "memory.reduce_once",
    "memory.sequence_parallel",
)  # fmt: skip
_NOT_IN_EVAL = {
    "eval takes one greedy reply to each prompt": (
        "group_size", "sampling.temperature", "sampling.top_p", "sampling.top_k",
    ),
    "eval runs on one device, with the built-in sampler": ("cluster", "sampler", "deadlines.placement"),
    "eval does not train": _ONLY_IN_TRAINING,
}  # fmt: skip


def in_training(config: Config, *, learners: int, adapter_rank: int) -> list[str]:
    """Return a warning for the settings that are not at their default and yet do nothing.

    learners: how many there will be. adapter_rank: that of `model`, or 0 if it is no adapter.
    """
    algorithm, sampler, vllm = config.algorithm, config.sampler, config.sampler.name == "vllm"
    clipping = ("algorithm.clip_low", "algorithm.clip_high", "algorithm.dual_clip")
    one_update = algorithm.epochs * algorithm.minibatches == 1
    rules = {
        "the loss is not `clip`": clipping if algorithm.loss != "clip" else (),
        "the loss is not `cispo`": ("algorithm.cispo_cap",) if algorithm.loss != "cispo" else (),
        "your own loss gets the log-probs, not a ratio": ()
        if isinstance(algorithm.loss, str)
        else ("algorithm.ratio",),
        "with one update a step there is nothing to clip (see algorithm.epochs and algorithm.minibatches)": (
            (*clipping, "critic.clip") if one_update else ()
        ),
        "the advantage is not `gae`": ("algorithm.lam",) if algorithm.advantage != "gae" else (),
        "kl.coef is 0": () if config.kl.coef else ("kl.place", "kl.estimator"),
        "kl.target is not set": () if config.kl.target else ("kl.horizon",),
        "the schedule is constant": ("optimizer.final_lr_share",) if config.optimizer.schedule == "constant" else (),
        "lora.rank is 0": () if config.lora.rank else ("lora.alpha",),
        "the model is an adapter, which keeps its own shape": (
            ("lora.alpha", "lora.targets", *["lora.rank"] * (config.lora.rank != adapter_rank)) if adapter_rank else ()
        ),
        "there is one learner": (
            ("cluster.shard", "cluster.offload", "memory.reduce_once", "memory.sequence_parallel") * (learners == 1)
        ),
        "cluster.ray is not set": () if config.cluster.ray else ("cluster.min_learners", "deadlines.placement"),
        "the sampler is not vLLM": () if vllm else ("sampler.key_env", "sampler.command", "sampler.concurrency"),
        "you run the vLLM servers": ("sampler.command", "sampler.replicas") if sampler.urls else (),
        "headway makes the key of the vLLM servers that it starts": () if sampler.urls else ("sampler.key_env",),
        "vLLM does the sampling": ("memory.sampling_rows", "memory.cache_tokens", "memory.merge") if vllm else (),
        "there is no tracker": () if config.trackers else ("deadlines.tracker",),
    }
    return _warnings(_changed(config), _always(config) | rules) + list(_in_lists(config))


def in_eval(config: Config, given: Iterable[str]) -> list[str]:
    """Return a warning for those of the given settings that do nothing in an evaluation."""
    given = list(given)
    rules = _NOT_IN_EVAL | _always(config) | {"eval.data is given too": ("data",) if "eval.data" in given else ()}
    return _warnings(given, rules) + list(_in_lists(config) if {"rewards", "mcp"} & set(given) else [])


def _always(config: Config) -> dict[str, tuple[str, ...]]:
    shares_pool = config.multi_turn or any(r.use and not (r.workers or r.device) for r in config.rewards)
    return {
        "there are no tools, environment or agent": (
            () if config.multi_turn else ("episodes", "deadlines.tool", "deadlines.episode")
        ),
        "only an agent needs an endpoint": () if config.agent else ("episodes.host",),
        "an agent runs its own tools": ("episodes.max_tool_chars", "deadlines.tool") if config.agent else (),
        "there is no judge": () if config.judge else ("deadlines.judge",),
        "no reward runs in the shared pool": () if shares_pool else ("user_code.workers",),
    }


def _in_lists(config: Config) -> Iterator[str]:
    """Yield the warnings for the tables that come in lists."""

    def of(table: Table, prefix: str, rules: Mapping[str, tuple[str, ...]]) -> list[str]:
        fields = type(table).model_fields
        changed = [prefix + name for name, info in fields.items() if getattr(table, name) != info.default]
        return _warnings(changed, {why: tuple(prefix + name for name in names) for why, names in rules.items()})

    for reward in config.rewards:
        rules = {
            f"{reward.title} is a reward model": ("args",) if reward.model else (),
            f"{reward.title} is a function, whose calls `batch` sizes": ("batch_size",) if reward.use else (),
            f"{reward.title} has no label": ("logit",) if reward.label is None else (),
            f"{reward.title} gets one sample a call": ("split",) if reward.batch == "sample" else (),
        }
        yield from of(reward, "rewards.", rules)
    for server in config.mcp:
        yield from of(server, "mcp.", {"that server has a url, not a command": ("cwd", "pass_env") * bool(server.url)})
    for tracker in config.trackers:
        names = ("project", "entity", "run_name", "offline") if tracker.name == "tensorboard" else ()
        yield from of(tracker, "trackers.", {"TensorBoard only writes files in the run folder": names})


def _changed(config: Config) -> list[str]:
    """Return the settings that differ from what they would be if left out, under this preset."""
    chosen: dict[str, Any] = {"algorithm": config.algorithm.name, "lora": {"rank": config.lora.rank}}
    plain = flatten(validate({"model": "-", "data": "-", "rewards": ["length"]} | chosen).model_dump())
    plain["lora.rank"] = type(config.lora).model_fields["rank"].default
    plain |= {"critic.clip": type(config.critic).model_fields["clip"].default} if config.critic else {}
    return [name for name, value in flatten(config.model_dump()).items() if value != plain.get(name)]


def _warnings(names: Iterable[str], rules: Mapping[str, tuple[str, ...]]) -> list[str]:
    """Group the names by the first rule that lists them or their table."""
    by_reason: dict[str, list[str]] = {}
    for name in names:
        if why := next((why for why, idle in rules.items() if name in idle or name.partition(".")[0] in idle), None):
            by_reason.setdefault(why, []).append(name)
    return [
        f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect, because {why}."
        for why, idle in by_reason.items()
    ]
