"""Learn a run's journalled steps again, to rebuild weights that have no checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from headway.config.config import Config
from headway.controller.records import RunRecords
from headway.controller.state import TrainingState
from headway.controller.step_learner import StepLearner
from headway.controller.user_code import UserCode
from headway.errors import InputError
from headway.learner.client.client import LearnerClient
from headway.runtime.reporter import Reporter
from headway.types import RolloutBatch


class Replayer:
    """Replays under the settings that the run had. It only reads the run's folder."""

    def __init__(
        self, config: Config, records: RunRecords, learner: LearnerClient, user_code: UserCode, reporter: Reporter
    ) -> None:
        """`user_code` is for an advantage of the user's own."""
        self._records = records
        self._learning = StepLearner(config, learner, user_code.rewards.custom_advantages)
        self._reporter = reporter

    async def replay(self, state: TrainingState, last: int) -> TrainingState:
        """Take a learner that holds the weights of `state` to those of a later step. Raises InputError."""
        await self._records.expect_replay_after(state.step)
        while state.step < last:
            self._reporter.notice(f"Replaying step {state.step + 1} of {last} from the journal.")
            state, learned = await self._learning.learn(await self._batch(state.step + 1), state)
            state = replace(state, metrics=self._records.compare_replay(state.step, learned))
        return state

    async def prompt_tokens(self, record: Mapping[str, object], step: int) -> int:
        """Return the length that the run planned its memory for, since the same plan gives the same bits."""
        if isinstance(tokens := record.get("prompt_tokens"), int):
            return tokens
        return max(len(group.task.prompt_ids) for group in (await self._batch(step)).groups)

    async def _batch(self, step: int) -> RolloutBatch:
        batch = await self._records.read_batch(step)
        if batch is None:
            raise InputError(f"Step {step} of the journal is missing, thinned or damaged.")
        return batch
