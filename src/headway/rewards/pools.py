"""Decide which pool of workers runs each reward, and what those workers load."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from headway.compat.reward_dialects import DialectSpec
from headway.config import reasoning_gym
from headway.config.config import Config
from headway.config.functions import Function
from headway.config.streams import streams_in
from headway.config.tables import Reward
from headway.errors import InputError
from headway.model_ref import ModelRef, no_hub_kernels
from headway.rewards import sandboxed
from headway.rewards.specs import RewardModelSpec, RewardSpec
from headway.runtime.launch.launcher import LocalSite, Site
from headway.runtime.process.supervised import Launch
from headway.utils import machine
from headway.workers.calls import Spec
from headway.workers.signatures import FunctionSpec

ADVANTAGE = "algorithm.advantage"
_LOSS = "algorithm.loss"  # which is loaded here only to find its faults early, and to fingerprint it


@dataclass(frozen=True, slots=True)
class PoolPlan:
    """A pool that is yet to be started."""

    functions: Mapping[str, Spec]
    launch: Launch
    size: int
    site: Callable[[], Site] = LocalSite


def plan_pools(
    config: Config,
    launch: Launch,
    site: Callable[[], Site],
    *,
    models: Mapping[str, ModelRef],
    tokenizer: ModelRef,
    device: str,
) -> list[PoolPlan]:
    """Give a reward model, and a function with its own `workers` or `device`, a local pool. The rest share one.

    `site` says where a process of the shared pool goes. `device` is that of a reward model which names none.
    """
    plans = []
    shared: dict[str, Spec] = {}
    for name, part in ((ADVANTAGE, config.algorithm.advantage), (_LOSS, config.algorithm.loss)):
        if isinstance(part, Function):
            shared[name] = FunctionSpec(part)
    for reward in config.rewards:
        spec = spec_of(reward, config, models=models, tokenizer=tokenizer, device=device)
        if reward.use is None:
            own_launch = replace(launch, memory_limit=None, environment=no_hub_kernels())
        elif reward.workers or reward.device:
            own_launch = replace(launch, environment=_device_environment(reward.device))
        else:
            shared[reward.title] = spec
            continue
        plans.append(PoolPlan({reward.title: spec}, own_launch, reward.workers or 1))
    if shared:
        size = config.user_code.workers or max(4, min(16, machine.cores())) * (1 + config.max_lag)
        plans.append(PoolPlan(shared, launch, size, site))
    return plans


def spec_of(
    reward: Reward, config: Config, *, models: Mapping[str, ModelRef], tokenizer: ModelRef, device: str
) -> Spec:
    """Return how a process loads the reward."""
    return _function_spec(reward, tokenizer, config) if reward.use else _model_spec(reward, models, device, config)


def _function_spec(reward: Reward, tokenizer: ModelRef, config: Config) -> Spec:
    assert reward.use
    if reward.use.spec in sandboxed.REWARDS:
        specs = [stream.function.spec for stream in streams_in(config)]
        tasks = tuple(spec for spec in specs if spec.startswith(reasoning_gym.PREFIX))
        return sandboxed.SandboxedSpec(reward.use.spec, config.sandbox, tasks)
    if reward.dialect == "trl":
        return RewardSpec(reward.use, reward.args)
    return DialectSpec(
        function=reward.use,
        dialect=reward.dialect,
        args=reward.args,
        tokenizer=tokenizer,
        chat_template=config.chat_template,
        trust_remote_code=config.trust_remote_code,
    )


def _model_spec(reward: Reward, models: Mapping[str, ModelRef], device: str, config: Config) -> Spec:
    assert reward.model
    if device == "cuda:0" and config.device == "auto":
        device = "auto"  # the same GPU, but one that torch cannot use is then no error
    return RewardModelSpec(
        model=models[reward.model],
        tokenizer=models[reward.tokenizer or reward.model],
        label=reward.label,
        logit=reward.logit,
        device=reward.device or device,
        batch_size=reward.batch_size,
        trust_remote_code=config.trust_remote_code,
    )


def _device_environment(device: str | None) -> dict[str, str]:
    """Return the environment in which a process sees only this device, as `cuda:0`."""
    if device is None or device == "auto":
        return {}
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    index = int(device.partition(":")[2] or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {"CUDA_VISIBLE_DEVICES": str(index)}
    names = [name for name in visible.split(",") if name]
    if index >= len(names):
        raise InputError(f'A reward\'s device is "{device}", but CUDA_VISIBLE_DEVICES lists {len(names)} GPUs.')
    return {"CUDA_VISIBLE_DEVICES": names[index]}
