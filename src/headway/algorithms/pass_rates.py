"""Estimate each prompt's pass rate from the groups so far, and from that its chance of teaching anything.

A group whose rewards tie has no advantage. That is likely for a prompt that is nearly always passed, or nearly never.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from headway.content import text_of
from headway.types import Group, Task

_PRIOR = 0.25  # passes, and as many failures. Under 1, since most prompts lie near one end or the other
_MEMORY = 0.75  # the weight left to a prompt's earlier replies at each new group, since the policy has moved on
_MEMORY_OF_NEW_PROMPTS = 0.95  # likewise, for how many of the prompts seen for the first time did not tie


class Estimate(NamedTuple):
    """What is known of one prompt. Older replies count for less."""

    passes: float
    failures: float
    tied: bool  # in its newest group. Rewards may differ without a pass, as when they give partial credit
    length: float  # the mean tokens of a reply in that group

    @property
    def pass_rate(self) -> float:
        return (self.passes + _PRIOR) / (self.passes + self.failures + 2 * _PRIOR)

    def chance_of_signal(self, replies: int) -> float:
        """Return the chance that so many new replies hold both a pass and a failure, under the Beta posterior."""
        total = self.passes + self.failures + 2 * _PRIOR

        def all_like(count: float) -> float:
            return math.prod((count + _PRIOR + n) / (total + n) for n in range(replies))

        return 1 - all_like(self.passes) - all_like(self.failures)


@dataclass(frozen=True, slots=True)
class PassRates:
    """The estimates of all the prompts seen. It is a function of the journal, so a replay rebuilds it exactly."""

    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    new_with_signal: float = 0.5  # the recent share of unseen prompts whose first replies did not tie

    def of(self, task: Task) -> Estimate | None:
        return self.estimates.get(_key(task))

    def including(self, groups: Sequence[Group], solved_at: float, *, remember: bool) -> PassRates:
        """Return the estimates after these groups. The rows of a stream never come again, so none is `remember`ed."""
        estimates = dict(self.estimates)
        new_with_signal = self.new_with_signal
        for group in groups:
            rewards = [score.total for score in group.scores if score.total is not None and not score.failure]
            if not rewards:
                continue
            key = _key(group.task)
            before = estimates.get(key)
            if before is None:
                new_with_signal += (1 - _MEMORY_OF_NEW_PROMPTS) * ((not group.tied) - new_with_signal)
            passes = sum(reward >= solved_at for reward in rewards)
            if remember:
                estimates[key] = Estimate(
                    passes=passes + (_MEMORY * before.passes if before else 0),
                    failures=len(rewards) - passes + (_MEMORY * before.failures if before else 0),
                    tied=group.tied,
                    length=mean_length(group),
                )
        return PassRates(estimates, new_with_signal)

    def stored(self) -> dict[str, Any]:
        return {"estimates": dict(self.estimates), "new_with_signal": self.new_with_signal}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> PassRates:
        return cls({key: Estimate(*fields) for key, fields in stored["estimates"].items()}, stored["new_with_signal"])


def mean_length(group: Group) -> float:
    return fmean(int(completion.sampled.sum()) for completion in group.completions)


def _key(task: Task) -> str:
    """A row whose prompt has been edited counts as unseen."""
    text = task.prompt if isinstance(task.prompt, str) else [text_of(message.get("content")) for message in task.prompt]
    return f"{task.row}-{zlib.crc32(json.dumps(text).encode()):08x}"
