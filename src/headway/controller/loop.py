"""The training loop: sample, score, advantages, update.

A step is in the journal before anything records that it was learned. So recovery is this same loop, started from a
checkpoint.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from headway.algorithms.advantages import Advantages
from headway.algorithms.pass_rates import PassRates
from headway.algorithms.samples import training_samples
from headway.config.config import Config
from headway.config.streams import Stream
from headway.controller.checkpoints import CheckpointManager
from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.rollouts.collector import RolloutCollector
from headway.controller.rollouts.source import batch_source
from headway.controller.samplers.backend import InferenceBackend
from headway.controller.state import TrainingState
from headway.controller.step_finisher import StepFinisher
from headway.controller.stopping import Stopper
from headway.controller.teachers.teacher import Teacher
from headway.controller.update import PolicyUpdater
from headway.controller.user_code import UserCode
from headway.errors import GaveUpError
from headway.events import Metrics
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
        self._learning = StepLearner(config, learner, user_code)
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
                metrics = await self._finisher.finish(batch, metrics)  # evaluate if due, record, and check the health
                del batch  # or else two steps would be in memory at once
                state = replace(state, metrics=metrics)
                async with self._saving_if_given_up(state):
                    await self._batches.work_ahead(state)
                self._finisher.record_save_seconds(await self._checkpoints.save_if_due(state))
                await self._stopper.review(metrics)  # early stopping and callbacks
            self._batches.cancel()
            await self._checkpoints.save(state)
            await self._checkpoints.write_final(state.step)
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
        async with self._saving_if_given_up(state):
            batch = await self._batches.next_batch(state)
        writing = in_background(self._records.write_batch(batch))
        try:
            yield batch
        finally:
            await follow(writing, what=f"the journal's entry for step {step}", whom="the disk")

    @contextlib.asynccontextmanager
    async def _saving_if_given_up(self, state: TrainingState) -> AsyncIterator[None]:
        try:
            yield
        except GaveUpError:
            await self._checkpoints.save(state)  # so that what has been learned can be exported
            raise


class StepLearner:
    """Learns from one step's batch. Given the same batch, state and weights, it does exactly the same."""

    def __init__(self, config: Config, learner: LearnerClient, user_code: UserCode) -> None:
        """`user_code` is for an advantage of the user's own."""
        self._config = config
        teacher_weight = config.teacher.weight if config.teacher else 0.0
        self._advantages = Advantages(config.algorithm, config.kl, user_code.rewards.custom_advantages, teacher_weight)
        self._updater = PolicyUpdater(config, learner)

    async def learn(self, batch: RolloutBatch, state: TrainingState) -> tuple[TrainingState, Metrics]:
        began = time.monotonic()
        updater, step = self._updater, batch.metadata.step
        kl_coef = updater.kl_coef(state)

        samples, scores = training_samples(batch, updater.algorithm)
        samples = await updater.add_logprobs(samples, step)  # only those that the objective needs
        samples, moments = await self._advantages.compute(samples, scores, kl_coef, state.reward_moments)
        logger.debug("advantages: %d samples of step %d", len(samples), step)
        metrics, kl_coef = await updater.update(samples, batch.metadata, kl_coef)

        state = TrainingState(
            step=step,
            cursor=batch.metadata.position,
            kl_coef=kl_coef,
            reward_moments=moments,
            pass_rates=self._pass_rates_after(batch, state.pass_rates),
        )
        return state, metrics | {"learn_seconds": time.monotonic() - began}

    def _pass_rates_after(self, batch: RolloutBatch, before: PassRates) -> PassRates:
        curriculum = self._config.curriculum
        if not curriculum.adaptive:
            return PassRates()
        return before.including(batch.groups, curriculum.solved_at, remember=not isinstance(self._config.data, Stream))
