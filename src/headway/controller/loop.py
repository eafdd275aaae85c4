"""The training loop: sample, score, advantages, update.

A step is written to the journal before it is learned from. So recovery is this same loop, started from a checkpoint.
"""

from __future__ import annotations

import functools
import logging
import time
from dataclasses import replace

from headway.algorithms.advantages import Advantages, CustomAdvantage
from headway.algorithms.samples import training_samples
from headway.config.config import Config
from headway.controller import demonstrations
from headway.controller.batches import BatchBuilder
from headway.controller.checkpoints import CheckpointManager
from headway.controller.inputs import Inputs
from headway.controller.prefetch import RolloutPrefetcher
from headway.controller.records import RunRecords
from headway.controller.rollouts import PromptToSample, RolloutCollector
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
from headway.runtime.waiting import offload
from headway.types import DataCursor, Group, RolloutBatch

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
        self._sampler = sampler
        self._user_code = user_code
        self._teacher = teacher
        self._stopper = stopper
        self._reporter = reporter
        self._collector = RolloutCollector(inputs, sampler, user_code)
        self._prefetcher = RolloutPrefetcher(self._sample_and_score, config.max_lag, inputs.steps)
        self._advantages = advantages_for(config, user_code.rewards.custom_advantages)
        self._updater = PolicyUpdater(config, learner)
        self._checkpoints = CheckpointManager(config, records, learner, reporter)
        self._finisher = StepFinisher(
            inputs, records, self._collector, self._prefetcher, learner, user_code.rewards, reporter
        )

    async def train(self) -> int:
        """Train a freshly loaded learner, and return the last step. A replaced learner starts here again."""
        try:
            state = await self._checkpoints.restore()
            await self._finisher.begin()
            await self._stopper.begin(state.step)
            while state.step < self._inputs.steps and not self._stopper.reason:
                batch = await self._next_batch(state)  # sample and score
                state, metrics = await learn(batch, state, self._advantages, self._updater)  # advantages and update
                metrics = await self._finisher.finish(batch, metrics)  # evaluate if due, record, and check the health
                state = replace(state, metrics=metrics)
                self._finisher.record_save_seconds(await self._checkpoints.save_if_due(state))
                await self._stopper.review(metrics)  # early stopping and callbacks
            await self._checkpoints.save(state)
            await self._checkpoints.write_final(state.step)
            return state.step
        finally:
            self._prefetcher.cancel()

    async def _sample_and_score(self, step: int, cursor: DataCursor) -> RolloutBatch:
        """Collect a step's batch and journal it. Both stages add their times to `builder.measured`."""
        builder = BatchBuilder(step, cursor, self._inputs, self._user_code, self._reporter)
        while prompts := await builder.next_prompts():  # more than once only if groups have to be replaced
            builder.add(await self._groups_for(prompts, builder.measured, step))
        batch = await builder.finish()
        await self._records.write_batch(batch)
        return batch

    async def _groups_for(self, prompts: list[PromptToSample], measured: dict[str, float], step: int) -> list[Group]:
        config = self._inputs.config
        if config.algorithm.supervised:
            tasks = [prompt.task for prompt in prompts]
            read = functools.partial(demonstrations.as_groups, tasks, self._inputs.renderer, step - 1)
            return await offload(read, what="the replies' text", whom="the tokenizer", seconds=config.deadlines.stall)
        rollouts = await self._collector.sample(prompts, measured, what=f"the replies of step {step}")
        groups = await self._collector.score(rollouts, measured, steps_done=step - 1)
        return await self._teacher.grade(groups, measured, step) if self._teacher else groups

    async def _next_batch(self, state: TrainingState) -> RolloutBatch:
        """Have the prefetcher run `_sample_and_score`, unless this step was journalled before a restart."""
        step = state.step + 1
        # A batch that was sampled ahead is in the journal too, but is no replay.
        if not self._prefetcher.begun and (journalled := await self._records.batch_to_replay(step)):
            logger.debug("step %d: replaying it from the journal", step)
            return journalled
        try:
            await self._sampler.publish(state.step)
            return await self._prefetcher.take(step, state.cursor)
        except GaveUpError:
            await self._checkpoints.save(state)  # so that what has been learned can be exported
            raise


def advantages_for(config: Config, custom: CustomAdvantage) -> Advantages:
    teacher_weight = config.teacher.weight if config.teacher else 0.0
    return Advantages(config.algorithm, config.kl, custom, teacher_weight)


async def learn(
    batch: RolloutBatch, state: TrainingState, advantages: Advantages, updater: PolicyUpdater
) -> tuple[TrainingState, Metrics]:
    """Learn from one step's batch. Given the same batch, state and weights, it does exactly the same."""
    began = time.monotonic()
    kl_coef = updater.kl_coef(state)

    samples, scores = training_samples(batch, updater.algorithm)
    samples = await updater.add_logprobs(samples, batch.metadata.step)  # only those that the objective needs
    samples, moments = await advantages.compute(samples, scores, kl_coef, state.reward_moments)
    logger.debug("advantages: %d samples of step %d", len(samples), batch.metadata.step)
    metrics, kl_coef = await updater.update(samples, batch.metadata, kl_coef)

    step, cursor = batch.metadata.step, batch.metadata.position
    state = TrainingState(step=step, cursor=cursor, kl_coef=kl_coef, reward_moments=moments)
    return state, metrics | {"learn_seconds": time.monotonic() - began}
