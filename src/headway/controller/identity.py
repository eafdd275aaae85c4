"""What a run was made with, as run.json records it, and whether the models at hand are still those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headway.config.command import Command
from headway.config.functions import Function
from headway.controller.inputs import Inputs
from headway.errors import InputError
from headway.model_ref import ModelRef, ModelRefs
from headway.runtime.reporter import Reporter
from headway.workers.run_code import RunCode


def record_of(inputs: Inputs, code: str) -> dict[str, Any]:
    """Return run.json. Models and data are known by their content and functions by their name, so all may move."""
    config = inputs.config
    sources = inputs.sources
    parts = {"advantage": config.algorithm.advantage, "loss": config.algorithm.loss}
    revisions: dict[str, str] = {}
    for ref in (sources.policy, sources.tokenizer, sources.critic, sources.teacher, *inputs.reward_models.values()):
        if ref:
            revisions |= ref.revisions
    reward_models = {reward.title: inputs.reward_models[reward.model] for reward in config.rewards if reward.model}
    return {
        "steps": inputs.steps,
        "code": code,
        "prompt_tokens": inputs.prompt_tokens,
        "pictures": inputs.pictures,
        "revisions": revisions,
        "data": inputs.data.stored(),
        "identity": {
            "model": sources.policy.identity,
            "tokenizer": sources.tokenizer.identity if config.tokenizer else None,
            "critic.model": sources.critic.identity if sources.critic else None,
            "teacher.model": sources.teacher.identity if sources.teacher else None,
            "data": inputs.loader.rows.digest,
            "eval.data": inputs.held_out.identity,
            "rewards": [[reward.title, reward.weight] for reward in config.rewards],
            "tools": [tool.use.name for tool in config.tools],
            "agent": config.agent.name if config.agent else None,
            "gym": config.gym.name if isinstance(config.gym, Function) else config.gym and "an OpenEnv server",
            "environments": {name: factory.name for name, factory in config.factories.items()},
            **{f"algorithm.{key}": part if isinstance(part, str) else part.name for key, part in parts.items()},
        },
        "files": _files_of(sources),
        "reward_models": {name: [ref.identity, dict(ref.contents)] for name, ref in reward_models.items()},
    }


def changed_files(record: Mapping[str, Any], sources: ModelRefs) -> tuple[list[str], list[str]]:
    """Return the models whose weights are not those of the run, and the other files of theirs that have changed."""
    identity = record["identity"]
    models = []
    if sources.policy.identity != identity["model"]:
        models.append("model")
    if sources.critic and sources.critic.identity != identity["critic.model"]:
        models.append("critic.model")
    others = []
    for setting, now in _files_of(sources).items():
        was = record.get("files", {}).get(setting)  # a run from 0.1.0 has none
        if not (was and now):
            continue
        changed = [part for part in {**was, **now} if was.get(part) != now.get(part)]
        if "weights" in changed and setting != "tokenizer":
            models.append(setting)
        others += [part for part in changed if part != "weights"]
    return list(dict.fromkeys(models)), list(dict.fromkeys(others))


def changed_rewards(before: Mapping[str, Any], after: Mapping[str, Any], code: RunCode) -> list[str]:
    """Return, in words, each change to the reward code or the reward models since `before` was recorded."""
    changed = []
    if not code.matches(before["code"]):
        changed.append("the reward code has changed")
    models = before.get("reward_models", {})
    for name, now in after["reward_models"].items():
        if name in models and models[name] != now:
            changed.append(f"the reward model {name} has changed")
    return changed


def require_same_model(command: Command, sources: ModelRefs, reporter: Reporter) -> None:
    """Raise InputError if a checkpoint would go onto another model than it was trained on, unless that was asked."""
    if not command.record:
        return
    models, others = changed_files(command.record, sources)
    if models and "model" not in command.given:
        raise InputError(
            f"The weights of {' and '.join(models)} ({sources.policy.root.name}) are not those that the run was "
            "trained on. Put them back, or say where they are with --model."
        )
    if models:
        text = f"{sources.policy.name} does not seem to be the model that the run was trained on. Using it as asked."
        reporter.warn_once("model", text)
    elif others:
        reporter.warn_once("model", f"The model's files have changed since the run was trained: {', '.join(others)}.")


def _files_of(sources: ModelRefs) -> dict[str, dict[str, str]]:
    named: dict[str, ModelRef | None] = {
        "model": sources.policy,
        "the model's base": sources.policy.base,
        "tokenizer": sources.tokenizer,
        "critic.model": sources.critic,
        "teacher.model": sources.teacher,
    }
    return {setting: dict(ref.contents) for setting, ref in named.items() if ref}
