"""Have the learners compute log-probs and take optimizer steps. The controller decides every cut and every weight."""

from __future__ import annotations

import functools
import itertools
import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from headway.algorithms import distillation, kl
from headway.algorithms.aggregation import token_weights
from headway.config.config import Config
from headway.controller import metrics
from headway.controller.state import TrainingState
from headway.data.loader import seed_of
from headway.events import Metrics
from headway.learner import packing
from headway.learner.client.client import LearnerClient
from headway.protocol import ComputeLogprobs, ModelOutputs, Update, UpdateResult
from headway.types import MicroBatch, StepMetadata, TrainingSample

logger = logging.getLogger(__name__)


class PolicyUpdater:
    """Turns a step's training samples into optimizer updates. It knows nothing of rewards."""

    def __init__(self, config: Config, learner: LearnerClient) -> None:
        self.algorithm = config.algorithm
        self._config = config
        self._learner = learner

    def kl_coef(self, state: TrainingState) -> float:
        """Return β for the step that follows this state."""
        return state.kl_coef if self._config.kl.target else self._config.kl.coef

    async def add_logprobs(self, samples: list[TrainingSample], step: int) -> list[TrainingSample]:
        """Add what must be known before the first update. With one update and no KL or critic, that is nothing."""
        if not any(sample.trained_tokens for sample in samples):
            return samples
        config = self._config
        reference = bool(config.kl.coef)
        values = config.critic is not None
        several_updates = self.algorithm.epochs * self.algorithm.minibatches > 1
        # The KL metric can do with the sampler's log-probs. A penalty in the reward needs the learner's own.
        old_for_kl = reference and (config.kl.place == "reward" or samples[0].sampler_logprobs is None)
        old_for_teacher = config.teacher is not None and any(map(distillation.needs_old_logprobs, samples))
        old = (several_updates and not self.algorithm.supervised) or values or old_for_kl or old_for_teacher
        if not (old or reference):
            return samples

        sequences = as_sequences(samples)
        outputs = await run_models(
            self._learner,
            [sequence for own in sequences for sequence in own],
            f"the log-probs and values of step {step}",
            temperature=config.learner_temperature,
            old=old,
            reference=reference,
            values=values,
        )
        return [
            packing.with_outputs(sample, [outputs[sequence] for sequence in own])
            for sample, own in zip(samples, sequences, strict=True)
        ]

    async def update(
        self, samples: list[TrainingSample], metadata: StepMetadata, kl_coef: float
    ) -> tuple[Metrics, float]:
        """Take the step's optimizer updates. Return their metrics, and β for the next step."""
        measured: Metrics = {"lr": metadata.lr, "loss": 0.0, "grad_norm": 0.0}
        if not samples:
            return measured, kl_coef
        results = []
        for minibatch in self._minibatches(samples, metadata.step):
            if result := await self._update_once(minibatch, metadata, kl_coef):
                results.append(result)
        measured |= metrics.of_updates(results) | metrics.of_reference(samples, kl_coef) | metrics.of_critic(samples)
        if self._config.teacher:
            measured["teacher_kl"] = distillation.teacher_kl(samples)

        settings = self._config.kl
        if settings.target and "kl_per_reply" in measured:
            kl_coef = kl.adapt_coef(kl_coef, measured["kl_per_reply"], settings.target, len(samples), settings.horizon)
        return measured, kl_coef

    def _minibatches(self, samples: list[TrainingSample], step: int) -> list[list[TrainingSample]]:
        """Return the samples of each update. Whole groups are shuffled, so a minibatch still shares its prompts."""
        minibatches = []
        for epoch in range(self.algorithm.epochs):
            ordered = samples
            if self.algorithm.minibatches > 1:
                rank_of_group = functools.cache(functools.partial(seed_of, self._config.seed, step, epoch))
                ordered = sorted(samples, key=lambda sample: rank_of_group(sample.group))
            for indices in np.array_split(range(len(ordered)), self.algorithm.minibatches):
                minibatches.append([ordered[index] for index in indices])
        return minibatches

    async def _update_once(
        self, samples: list[TrainingSample], metadata: StepMetadata, kl_coef: float
    ) -> UpdateResult | None:
        """Return None, and ask for nothing, if no sample has a gradient."""
        config, learner = self._config, self._learner
        kl_coef = kl_coef if config.kl.place == "loss" else 0.0
        lengths = [sample.trained_tokens for sample in samples]
        weights = token_weights(lengths, self.algorithm.aggregation, metadata.max_new_tokens)
        needed = [  # the others have been counted in the weights
            replace(sample, weight=weight)
            for sample, weight in zip(samples, weights, strict=True)
            if self._has_gradient(sample, kl_coef)
        ]
        logger.debug("update: %d of %d samples have a gradient; lr %.3g", len(needed), len(samples), metadata.lr)
        if not needed:
            return None

        sequences = [sequence for own in as_sequences(needed) for sequence in own]
        request = functools.partial(
            Update,
            lr=metadata.lr,
            critic_lr=metadata.critic_lr,
            kl_coef=kl_coef,
            importance_band=metadata.importance_band,
            value_weight=1 / sum(lengths),
            policy=not config.critic or metadata.step > config.critic.head_start,
        )

        def requests() -> dict[int, Update]:
            dealt = _deal(learner, sequences)
            return {rank: request(batches=own, limits=learner.limits) for rank, own in enumerate(dealt)}

        by_rank = await learner.ask_each(requests, f"an update of step {metadata.step}")
        sums = Counter[str]()
        for result in by_rank.values():
            sums.update(result.sums)
        return replace(by_rank[0], tokens=sum(result.tokens for result in by_rank.values()), sums=dict(sums))

    def _has_gradient(self, sample: TrainingSample, kl_coef: float) -> bool:
        if not sample.trained_tokens:
            return False
        own_loss = not isinstance(self.algorithm.loss, str)
        has_other_terms = bool(kl_coef or self._config.critic or self.algorithm.entropy_bonus)
        return own_loss or has_other_terms or bool(np.any(sample.advantages))


async def run_models(
    learner: LearnerClient,
    sequences: list[TrainingSample],
    what: str,
    *,
    temperature: float,
    old: bool = True,
    reference: bool = False,
    values: bool = False,
) -> dict[TrainingSample, ModelOutputs]:
    """Return the log-probs and values of each sequence, computed with no gradient."""
    request = functools.partial(ComputeLogprobs, temperature=temperature, old=old, reference=reference, values=values)
    dealt: list[list[MicroBatch]] = []

    def requests() -> dict[int, ComputeLogprobs]:
        nonlocal dealt
        dealt = _deal(learner, sequences)  # anew at each try, since the limits may have been lowered
        return {rank: request(batches=own, limits=learner.limits) for rank, own in enumerate(dealt)}

    by_rank = await learner.ask_each(requests, what)
    outputs: dict[TrainingSample, ModelOutputs] = {}
    for rank, batches in enumerate(dealt):
        outputs |= zip(itertools.chain(*batches), by_rank[rank], strict=True)
    return outputs


def _deal(learner: LearnerClient, sequences: list[TrainingSample]) -> list[list[MicroBatch]]:
    """Return each learner's micro-batches. Sharded learners enter collectives in every pass, so they get as many."""
    limit, shared = learner.limits.micro_batch_tokens, learner.loaded.shared
    if learner.limits.sequence_parallel:
        dealt = [packing.pack(sequences, limit, shared=shared)] * learner.count
    else:
        dealt = packing.deal(sequences, limit, learner.count, shared=shared, level=learner.sharded)
    logger.debug("micro-batches of up to %d tokens, by learner: %s", limit, [len(own) for own in dealt])
    return dealt


def as_sequences(samples: list[TrainingSample]) -> list[list[TrainingSample]]:
    """Return, for each sample, the sequences that the model reads. Most samples are one."""
    spare_groups = itertools.count(-1, -1)
    return [packing.sequences(sample, spare_groups) for sample in samples]
