"""How a worker loads the built-in rewards that run the model's text as code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from headway.config import reasoning_gym
from headway.config.sandbox import Sandbox
from headway.errors import InputError
from headway.rewards.calls import STANDARD_ARGUMENTS, THOUGHT_ARGUMENTS
from headway.rewards.code import CodeReward
from headway.rewards.reasoning_gym_scorer import ReasoningGymReward, evaluates_answers
from headway.workers import sandbox
from headway.workers.calls import LoadedFunction, Spec
from headway.workers.signatures import signature_of

REWARDS: dict[str, Callable[[Sandbox], Callable[..., Any]]] = {
    "code": CodeReward,
    reasoning_gym.REWARD: ReasoningGymReward,
}


@dataclass(frozen=True, slots=True)
class SandboxedSpec(Spec):
    """Loads such a reward, once the sandbox has been seen to work."""

    builtin: str
    settings: Sandbox
    tasks: tuple[str, ...]  # of reasoning-gym, among the run's data

    def load(self, name: str) -> LoadedFunction:
        if self.builtin == "code" or any(map(_needs_sandbox, self.tasks)):
            sandbox.require(self.settings)
        reward = REWARDS[self.builtin](self.settings)
        signature = replace(signature_of(reward), supplied=(*STANDARD_ARGUMENTS, *THOUGHT_ARGUMENTS))
        return LoadedFunction(reward, signature)


def _needs_sandbox(task: str) -> bool:
    try:
        return evaluates_answers(task)
    except InputError as error:
        raise InputError(f"{task} {str(error).rstrip('.')}{'' if str(error).endswith('?') else '.'}") from None
