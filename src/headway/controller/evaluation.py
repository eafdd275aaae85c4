"""Score the policy on the held-out prompts."""

from __future__ import annotations

import logging

from headway.controller import metrics
from headway.controller.inputs import Inputs
from headway.controller.rollouts import PromptToSample, RolloutCollector
from headway.events import Metrics
from headway.types import Group

logger = logging.getLogger(__name__)


class Evaluator:
    """Samples one greedy completion for each held-out prompt, and scores it. Training and `headway eval` share it."""

    def __init__(self, inputs: Inputs, collector: RolloutCollector) -> None:
        self._settings = inputs.config.eval
        self._judged = inputs.config.judge is not None
        self._tasks = inputs.held_out.tasks
        self._last_step = inputs.steps
        self._collector = collector

    def is_due(self, step: int) -> bool:
        if self._settings is None:
            return False
        return step % self._settings.every == 0 or step == self._last_step

    async def evaluate(self, step: int, rivals: list[Group]) -> tuple[list[Group], Metrics]:
        """Return the scored completions and their metrics.

        A judge's scores are relative, so it compares each completion with the one for its prompt in `rivals`.
        """
        logger.debug("step %d: evaluating on %d held-out prompts", step, len(self._tasks))
        logged: dict[str, float] = {}
        prompts = [PromptToSample(task, seeds=[0]) for task in self._tasks]
        rollouts = await self._collector.sample(prompts, logged, what="the held-out replies", greedy=True)
        groups = await self._collector.score(rollouts, logged, steps_done=step, held_out=True, rivals=rivals)

        measured = metrics.of_groups(groups)
        measured |= {name: value for name, value in logged.items() if not name.endswith("seconds")}
        if self._judged:
            measured["win_rate"] = measured.get("rewards/judge")
        return groups, measured
