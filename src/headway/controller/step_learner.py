"""From a step's batch to new weights: advantages, and then the update."""

from __future__ import annotations

import logging
import time

from headway.algorithms.advantages import Advantages, CustomAdvantage
from headway.algorithms.pass_rates import PassRates
from headway.algorithms.samples import training_samples
from headway.config.config import Config
from headway.config.streams import Stream
from headway.controller.state import TrainingState
from headway.controller.update import PolicyUpdater
from headway.events import Metrics
from headway.learner.client.client import LearnerClient
from headway.types import RolloutBatch

logger = logging.getLogger(__name__)


class StepLearner:
    """Learns from one step's batch. Given the same batch, state and weights, it does exactly the same."""

    def __init__(self, config: Config, learner: LearnerClient, custom_advantage: CustomAdvantage) -> None:
        self._config = config
        teacher_weight = config.teacher.weight if config.teacher else 0.0
        self._advantages = Advantages(config.algorithm, config.kl, custom_advantage, teacher_weight)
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
