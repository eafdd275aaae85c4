"""Decide what one reward is called with. Training, `rescore` and its debugger all build their calls here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway import content
from headway.config.tables import Reward
from headway.errors import InputError, did_you_mean
from headway.rewards import arguments, builtins
from headway.rewards.builtins import Reading
from headway.rewards.calls import THOUGHT_ARGUMENTS, RewardCall, TrainerState
from headway.types import Prompt, Rollout
from headway.workers.calls import Signature


@dataclass(frozen=True, slots=True)
class RewardRequests:
    """Turns rollouts into the calls of one reward, as its settings and its signature ask."""

    reward: Reward
    signature: Signature
    has_environments: bool = False

    @property
    def wants_environments(self) -> bool:
        """Whether the run has environments, and the reward takes them as an argument."""
        return self.has_environments and self.signature.gets_columns and self.signature.takes("environments")

    def names(self, argument: str) -> bool:
        """Return whether the function is known to take this argument by name, rather than through **kwargs."""
        return argument in (self.signature.accepted or self.signature.required)

    def may_read(self, column: str) -> bool:
        """Return whether the function can get at a column."""
        return self.reward.dialect != "trl" or self.signature.takes(self.reward.columns.get(column, column))

    def check(self, columns: Collection[str], data: str) -> list[str]:
        """Refuse a function that the data cannot satisfy, and return warnings."""
        reward = self.reward
        for name in reward.columns:
            if name not in columns:
                raise InputError(
                    f'The reward {reward.title} renames the column "{name}", which {data} lacks.'
                    f"{did_you_mean(name, columns)} Its columns are: {', '.join(columns)}."
                )
        names = list(self._renamed(dict.fromkeys(columns)))
        if reward.use and reward.use.spec.isidentifier():
            builtins.check(reward.use.spec, reward.args, names, data)
        if self.has_environments:
            names = [*names, "environments"]
        return arguments.check(reward, self.signature, names, data)

    def batches(self, rollouts: Sequence[Rollout]) -> list[list[int]]:
        """Divide the rollouts among calls, as the reward's `batch` setting says. Return each call's indices."""
        batches = defaultdict[int, list[int]](list)
        for index, rollout in enumerate(rollouts):
            keys = {"sample": index, "group": rollout.group, "step": 0}
            batches[keys[self.reward.batch]].append(index)
        return list(batches.values())

    def call(self, rollouts: Sequence[Rollout], state: TrainerState) -> RewardCall:
        """Return one call on these rollouts, which holds no more than the reward can read."""
        reward, signature = self.reward, self.signature
        rows = [self._renamed(rollout.task.columns) for rollout in rollouts]
        present = dict.fromkeys(name for row in rows for name in row)
        wanted = [name for name in present if reward.dialect != "trl" or signature.takes(name)]
        columns = {name: [row.get(name) for row in rows] for name in wanted}
        if self.wants_environments:
            columns["environments"] = [rollout.environment for rollout in rollouts]
        wants_readings = any(map(signature.takes, (*THOUGHT_ARGUMENTS, "readings")))
        prompts = [rollout.task.prompt for rollout in rollouts]
        completions = [rollout.for_reward(raw=reward.raw) for rollout in rollouts]
        has_pictures = any(content.pictures_in(rollout.task.messages + rollout.messages) for rollout in rollouts)
        reads_prompts = reward.dialect != "trl" or signature.takes("prompts")
        if has_pictures and (reward.model or not reads_prompts):
            prompts = list(map(_as_text, prompts))
        if has_pictures and reward.model:
            completions = list(map(_as_text, completions))
        return RewardCall(
            name=reward.title,
            prompts=prompts,
            completions=completions,
            has_pictures=has_pictures,
            readings=[Reading.of(rollout) for rollout in rollouts] if wants_readings else [],
            completion_ids=[rollout.completion.ids for rollout in rollouts],
            prompt_ids=[rollout.task.prompt_ids for rollout in rollouts],
            finishes=[rollout.completion.finish for rollout in rollouts],
            groups=[rollout.group for rollout in rollouts],
            columns=columns,
            args=reward.args,
            state=state,
        )

    def _renamed(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        new_names = self.reward.columns
        kept = {name: value for name, value in columns.items() if name not in new_names}
        return kept | {new: columns[old] for old, new in new_names.items() if old in columns}


def _as_text(given: Prompt) -> Prompt:
    """Return a prompt or a completion without its pictures."""
    return given if isinstance(given, str) else content.as_text(given)
