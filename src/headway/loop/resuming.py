"""Whether these settings may continue the run in a folder."""

from __future__ import annotations

import json
from typing import Any

from headway.core.config import Config
from headway.core.errors import InputError
from headway.core.settings import fields, flatten
from headway.core.text import shorten
from headway.loop.inputs import Inputs
from headway.store.settings import may_be_same, storable

# What may change: it does not alter how a journalled step is learned from, or the journal records it.
FREE = (
    "out", "steps", "epochs", "device", "dtype", "fast_path", "trust_remote_code", "max_prompt_tokens", "long_prompts",
    "optimizer.lr", "optimizer.schedule", "optimizer.warmup_steps", "optimizer.warmup_share",
    "optimizer.final_lr_share",
    "critic.lr", "critic.warmup_steps", "critic.device", "algorithm.resample",
    "sampling.max_new_tokens", "sampling.top_p", "sampling.top_k", "sampling.stop", "sampling.eos_token_ids",
    "sampling.repetition_penalty",
    "eval", "checkpoint", "deadlines", "recovery", "user_code", "memory", "features", "notify",
    "episodes", "mcp", "judge", "cluster", "sampler", "max_lag", "trackers",
)  # fmt: skip
_BY_NAME = ("rewards", "algorithm.advantage", "algorithm.loss", "tools", "agent", "environment", "environments")
_BY_IDENTITY = ("model", "tokenizer", "critic.model", "data", *_BY_NAME)


def settings_of(config: Config) -> dict[str, Any]:
    return dict(storable(config.model_dump()))


def record_of(inputs: Inputs, code: str) -> dict[str, Any]:
    """Return run.json. Models and data are known by their content and functions by their name, so all may move."""
    config, sources = inputs.config, inputs.sources
    held_out, parts = inputs.held_out_feed, {"advantage": config.algorithm.advantage, "loss": config.algorithm.loss}
    everything = [sources.policy, sources.tokenizer, *filter(None, [sources.critic]), *inputs.reward_models.values()]
    return {
        "steps": inputs.steps,
        "code": code,
        "revisions": {name: commit for source in everything for name, commit in source.revisions.items()},
        "identity": {
            "model": sources.policy.identity,
            "tokenizer": sources.tokenizer.identity if config.tokenizer else None,
            "critic.model": sources.critic.identity if sources.critic else None,
            "data": inputs.feed.rows.digest,
            "eval.data": f"{held_out.rows.digest} up to row {config.eval.limit}" if held_out and config.eval else None,
            "rewards": [[reward.title, reward.weight] for reward in config.rewards],
            "tools": [tool.use.name for tool in config.tools],
            "agent": config.agent.name if config.agent else None,
            "environments": {name: factory.name for name, factory in config.factories.items()},
            **{f"algorithm.{key}": part if isinstance(part, str) else part.name for key, part in parts.items()},
        },
    }


def changes(before: dict[str, Any], after: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the changed settings that are allowed, and those that are not."""
    old, new = flatten(before), flatten(after)
    # A setting that is newer than the run was at its default then.
    defaults = {name: info.default for name, info in fields() if not info.is_required()}
    allowed: list[str] = []
    refused: list[str] = []
    for name in dict.fromkeys([*old, *new]):
        was, now = (storable(side.get(name, defaults.get(name))) for side in (old, new))
        by_identity = name in (*_BY_IDENTITY, "out", "eval.data") or name.startswith("environments.")
        if not (by_identity or may_be_same(was, now)):
            free = name in FREE or name.partition(".")[0] in FREE
            (allowed if free else refused).append(f"{name} was {_shown(was)} and is now {_shown(now)}")
    return allowed, refused


def clashes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Return the inputs that are not those that the run was started with."""
    found = []
    for name, now in after["identity"].items():
        was = before["identity"].get(name)
        if was != now and not (name == "eval.data" and None in (was, now)):
            named = name in _BY_NAME
            found.append(f"{name} was {_shown(was)} and is now {_shown(now)}" if named else f"{name} is not the same")
    return found


def refusal(folder: object, problems: list[str]) -> InputError:
    return InputError(
        f"{folder} holds a run that these settings would corrupt: {'; '.join(problems)}. "
        "Change that back to resume, or choose another `out` to start a new run."
    )


def _shown(value: object) -> str:
    return "not set" if value is None else shorten(json.dumps(value, ensure_ascii=False), 100)
