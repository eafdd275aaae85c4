"""The training loop: sample, score, advantages, update.

A step is in the journal before anything records that it was learned. So recovery is this same loop, started from a
checkpoint.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace

from headway.controller.checkpoints import CheckpointManager
from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.rollouts.collector import RolloutCollector
from headway.controller.rollouts.source import batch_source
from headway.controller.samplers.backend import InferenceBackend
from headway.controller.state import TrainingState
from headway.controller.step_finisher import StepFinisher
from headway.controller.step_learner import StepLearner
from headway.controller.stopping import Stopper
from headway.controller.teachers.teacher import Teacher
from headway.controller.user_code import UserCode
from headway.errors import GaveUpError
from headway.learner.client.client import LearnerClient
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import follow, in_background
from headway.types import RolloutBatch

logger = logging.getLogger(__name__)


class TrainingLoop:
    """Takes a run from its newest checkpoint to its last step."""

    def __init__(
        self,
        inputs: Inputs,
        records: RunRecords,
        learner: LearnerClient,
        sampler: InferenceBackend,
        user_code: UserCode,
        teacher: Teacher | None,
        stopper: Stopper,
        reporter: Reporter,
    ) -> None:
        config = inputs.config
        self._inputs = inputs
        self._records = records
        self._stopper = stopper
        collector = RolloutCollector(inputs, sampler, user_code)
        self._batches = batch_source(inputs, records, collector, user_code, teacher, reporter)
        self._learning = StepLearner(config, learner, user_code.rewards.custom_advantages)
        self._checkpoints = CheckpointManager(config, records, learner, reporter)
        self._finisher = StepFinisher(inputs, records, collector, self._batches, learner, user_code.rewards, reporter)

    async def train(self) -> int:
        """Train a freshly loaded learner, and return the last step. A replaced learner starts here again."""
        try:
            state = await self._checkpoints.restore()
            await self._finisher.begin()
            await self._stopper.begin(state.step)
            while state.step < self._inputs.steps and not self._stopper.reason:
                async with self._next_batch(state) as batch:  # sample and score
                    state, metrics = await self._learning.learn(batch, state)  # advantages and update
                await self._batches.work_ahead(state)
                metrics = await self._finisher.finish(batch, metrics)  # evaluate if due, record, and check the health
                del batch  # or else two steps would be in memory at once
                state = replace(state, metrics=metrics)
                self._finisher.record_save_seconds(await self._checkpoints.save_if_due(state))
                await self._stopper.review(metrics)  # early stopping and callbacks
            self._batches.cancel()
            await self._checkpoints.save(state)
            await self._checkpoints.write_final(state.step)
            await self._records.on_disk(self._records.pending.remove_if_empty, "the removal of a folder")
            return state.step
        finally:
            self._batches.cancel()

    @contextlib.asynccontextmanager
    async def _next_batch(self, state: TrainingState) -> AsyncIterator[RolloutBatch]:
        """Yield the journalled batch of the next step, or else a new one, which is journalled while it is in use."""
        step = state.step + 1
        if not self._batches.begun and (journalled := await self._records.batch_to_replay(step)):
            logger.debug("step %d: replaying it from the journal", step)
            yield journalled
            return
        try:
            batch = await self._batches.next_batch(state)
        except GaveUpError:
            await self._checkpoints.save(state)  # so that what has been learned can be exported
            raise
        writing = in_background(self._records.write_batch(batch))
        try:
            yield batch
        finally:
            await follow(writing, what=f"the journal's entry for step {step}", whom="the disk")
