"""The calls of a reward function and of an advantage function, as they run in the user-code worker."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headway.compat.reward_dialects import DialectReward
from headway.rewards import builtins
from headway.runtime import waiting
from headway.types import Failure
from headway.utils.pickled_value import unwrap
from headway.utils.text import redact
from headway.workers.calls import Functions, Scores, WorkerCall
from headway.workers.connections import contacts
from headway.workers.values import values_of

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
THOUGHT_ARGUMENTS = ("reasoning_content", "answer_content")  # a column of the same name takes the place of either
_LONGEST_EXTRA = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainerState:
    """The part of transformers' TrainerState that rewards use."""

    global_step: int  # steps finished
    max_steps: int
    epoch: float
    evaluating: bool = False


@dataclass(frozen=True, kw_only=True)
class RewardCall(WorkerCall):
    """One call of a reward on some completions. Each list has an entry for each of them."""

    name: str
    prompts: list[Any]
    completions: list[Any]
    readings: list[builtins.Reading]  # empty if the reward cannot take them
    completion_ids: list[Any]  # arrays, which take an eighth of the room of lists
    prompt_ids: list[Any]
    finishes: list[str]
    groups: list[int]
    columns: Mapping[str, list[Any]]
    args: Mapping[str, Any]
    state: TrainerState

    @property
    def given(self) -> object:
        return [self.completions, self.columns]

    def keywords(self, functions: Functions) -> Collection[str]:
        signature = functions[self.name].signature
        return [*signature.supplied, *(self.columns if signature.gets_columns else ())]

    def run(self, functions: Functions) -> Scores | Failure:
        """Call the reward with the arguments that it takes, and check what it returns."""
        function, signature = functions[self.name]
        log = _Log(len(self.prompts))
        columns = {name: [copy.deepcopy(unwrap(value)) for value in values] for name, values in self.columns.items()}
        args = {name: value for name, value in self.args.items() if name not in signature.used_args}
        if isinstance(function, DialectReward):
            result = function(replace(self, args=args), columns, log)
        else:
            offered: dict[str, Any] = {
                "reasoning_content": [reading.thought for reading in self.readings],
                "answer_content": [reading.answer for reading in self.readings],
                **columns,
                "prompts": [copy.deepcopy(prompt) for prompt in self.prompts],
                "completions": self.completions,
                "completion_ids": [ids.tolist() for ids in self.completion_ids],
                "trainer_state": self.state,
                "log_metric": log.metric,
                "log_extra": log.extra,
                **args,
            }
            if getattr(function, "__module__", None) == builtins.__name__:
                offered["readings"] = self.readings
            result = function(**{name: value for name, value in offered.items() if signature.takes(name)})
        values = values_of(waiting.settle(result), [len(ids) for ids in self.completion_ids])
        if isinstance(values, Failure):
            return values
        connected = bool(contacts.in_this_call)
        return Scores(values=values, metrics=log.metrics, extras=log.extras, warnings=log.warnings, connected=connected)


@dataclass(frozen=True)
class AdvantageCall(WorkerCall):
    """One call of the user's advantage function, on one group's rewards."""

    name: str
    rewards: list[float]

    def run(self, functions: Functions) -> Scores | Failure:
        result = functions[self.name].call(np.array(self.rewards))
        values = values_of(result, [None] * len(self.rewards))
        return values if isinstance(values, Failure) else Scores(values=values)


class _Log:
    """Collects what one call of a reward logs."""

    def __init__(self, completions: int) -> None:
        self._completions = completions
        self.metrics: list[tuple[str, float]] = []
        self.extras: dict[str, list[Any]] = {}
        self.warnings: dict[str, str] = {}

    def metric(self, name: object, value: Any) -> None:
        self.metrics.append((str(name), float(value)))

    def extra(self, column: object, values: Iterable[Any]) -> None:
        plain = [_plain(value) for value in values]
        if len(plain) == self._completions:
            self.extras[str(column)] = plain
        else:
            self.warnings[str(column)] = (
                f'gave log_extra {len(plain)} values of "{column}" for {self._completions} completions, '
                "so they were not kept. Give one for each."
            )


def _plain(value: Any) -> Any:
    """Return a value as JSON data, or as shortened text if it is too long."""
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text) if len(text) <= _LONGEST_EXTRA else redact(text)[:_LONGEST_EXTRA]
