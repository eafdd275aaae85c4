"""Decide how many replies a prompt gets when its turn comes: a whole group, a few to screen it, or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from headway import content
from headway.algorithms.pass_rates import Estimate, PassRates, mean_length
from headway.config.config import Config
from headway.controller.rollouts.collector import PromptToSample
from headway.data.loader import seed_of
from headway.types import Group, SkippedPrompt, Task
from headway.utils.text import redact

_MOST_LISTED = 50  # of a step's skipped prompts, in the journal
_LISTED_CHARACTERS = 100
_SKIPPING = -1  # keeps the coin for skipping a prompt apart from every reply's seed


class Choice(NamedTuple):
    """What to sample of a prompt, and the chance that the step gets a group out of that."""

    prompt: PromptToSample
    chance: float = 1.0


class Curriculum:
    """One step's choices, and a count of what they spared. They depend only on the seed and the pass rates."""

    def __init__(self, config: Config, pass_rates: PassRates, step: int) -> None:
        self._config = config
        self._pass_rates = pass_rates
        self._step = step
        self._skipped: list[Estimate] = []
        self.listed: list[SkippedPrompt] = []

    def choose(self, task: Task) -> Choice | None:
        """Return None to skip the prompt."""
        config, place = self._config, task.place or 0
        seeds = [seed_of(config.seed, self._step, place, n) for n in range(config.group_size)]
        estimate = self._pass_rates.of(task) if config.curriculum.adaptive else None
        if estimate and not estimate.tied:
            return Choice(PromptToSample(task, seeds))
        if estimate:
            worth = max(config.curriculum.explore, estimate.chance_of_signal(config.group_size))
            if seed_of(config.seed, _SKIPPING, place) / 2**64 >= worth:
                self._note_skipped(task, estimate)
                return None
        screen = config.screening_replies
        if not screen:
            return Choice(PromptToSample(task, seeds))
        chance = estimate.chance_of_signal(screen) if estimate else self._pass_rates.new_with_signal
        return Choice(PromptToSample(task, seeds[:screen], later_seeds=seeds[screen:]), chance)

    def metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return what was not sampled. The tokens are an estimate, from each prompt's newest replies."""
        config = self._config
        if not config.curriculum.adaptive:
            return {}
        screened_out = [group for group in groups if len(group.scores) < config.group_size]
        saved = sum(config.group_size * estimate.length for estimate in self._skipped)
        saved += sum((config.group_size - len(group.scores)) * mean_length(group) for group in screened_out)
        solved = sum(estimate.pass_rate > 0.5 for estimate in self._skipped)
        return {
            "skipped_solved": solved,
            "skipped_hopeless": len(self._skipped) - solved,
            "screened_out": len(screened_out),
            "tokens_saved": round(saved),
        }

    def _note_skipped(self, task: Task, estimate: Estimate) -> None:
        self._skipped.append(estimate)
        if len(self.listed) < _MOST_LISTED:
            text = redact(content.text_of(task.messages[-1].get("content"), content.SHOWN))
            self.listed.append(SkippedPrompt(task.row, text[-_LISTED_CHARACTERS:], round(estimate.pass_rate, 3)))


def rest_of(prompt: PromptToSample, first: Group) -> PromptToSample | None:
    """Return the rest of the group, if the prompt was being screened and its first replies did not tie."""
    if not prompt.later_seeds or first.tied:
        return None
    return PromptToSample(prompt.task, list(prompt.later_seeds), screened=True)
