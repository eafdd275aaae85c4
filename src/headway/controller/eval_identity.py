"""What an evaluation is of, so that a kept result is used again only for the very same one."""

from __future__ import annotations

import hashlib
import platform
from importlib.metadata import version

import headway
from headway.config.eval_details import EvalDetails
from headway.controller.inputs import Inputs
from headway.model_ref import ModelRef
from headway.store.evaluations import EvalRecord, digest, weights_of
from headway.store.settings import storable
from headway.utils import machine
from headway.utils.progress import tick
from headway.utils.text import scrub


def blank_record(inputs: Inputs, code: str, details: EvalDetails) -> EvalRecord:
    """Return the record of the evaluation that is about to be made, with no result yet. It reads the disk."""
    command = inputs.command
    config = inputs.config
    weights = weights_of(command.checkpoint) if command.checkpoint else None
    reward_models = {name: _exactly(ref) for name, ref in inputs.reward_models.items()}
    yardstick = digest([inputs.held_out.identity, code, reward_models])

    tokens = hashlib.sha256()
    for task in inputs.held_out.tasks:
        tokens.update(task.prompt_ids.tobytes())
        tick()
    models = [_exactly(ref) for ref in (inputs.sources.policy, inputs.sources.policy.base, inputs.sources.tokenizer)]
    software = [headway.__version__, version("torch"), version("transformers"), version("peft")]
    hardware = [platform.node(), len(machine.gpus())]
    settings = storable(config.model_dump(exclude={"out"}))
    place = [command.step, str(command.checkpoint), details.own_weights]
    return EvalRecord(
        key=digest([yardstick, weights, place, models, tokens.hexdigest(), settings, software, hardware]),
        yardstick=yardstick,
        step=command.step if details.own_weights else None,
        model=config.model,
        weights=weights,
        time=0.0,
        data={name: scrub(loader.rows.name) for name, loader in inputs.held_out.loaders.items()},
        rewards=[reward.title for reward in config.rewards] + (["judge"] if config.judge else []),
        overrides=sorted(command.given),
        result={},
    )


def is_repeatable(inputs: Inputs, kept: EvalRecord) -> bool:
    """Return whether the same evaluation should give that result again. A server may change, and a failure may pass."""
    config = inputs.config
    return not (config.judge or config.mcp or isinstance(config.gym, str) or kept.result.get("failed_episodes"))


def _exactly(ref: ModelRef | None) -> object:
    """A hub model goes by its commit. A folder's hashes cover only pieces of it, so its files' times count too."""
    return ref and [ref.identity, ref.revision, dict(ref.contents), ref.stamp]
