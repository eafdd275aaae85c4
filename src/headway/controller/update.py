"""From a journalled round to optimizer updates. Given the same round and weights, it does exactly the same."""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from headway.algorithms import advantages, control, credit
from headway.config.config import Config
from headway.data.loader import seed_of
from headway.events import Metrics
from headway.learner import packing
from headway.learner.client.client import LearnerClient
from headway.protocol import ComputeLogprobs, MicroBatch, ModelOutputs, TrainingSample, Update, UpdateResult
from headway.types import DataCursor, RolloutBatch, Score, StepMetadata


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingState:
    """All that a run carries from step to step, beside weights and optimizer."""

    step: int = 0
    position: DataCursor = DataCursor()
    kl_coef: float
    rewards: control.RunningMoments = control.RunningMoments()
    line: Metrics = field(default_factory=dict)  # this step's metrics, in case that line is ever torn

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> TrainingState:
        parts: dict[str, Any] = {
            "position": DataCursor(**stored["position"]),
            "rewards": control.RunningMoments(**stored["rewards"]),
        }
        return cls(**stored | parts)


class PolicyUpdater:
    def __init__(self, config: Config, learner: LearnerClient, custom_advantage: credit.Custom) -> None:
        self._config, self._learner, self._custom_advantage = config, learner, custom_advantage

    async def teach(self, batch: RolloutBatch, state: TrainingState) -> tuple[TrainingState, Metrics]:
        """Learn from a round, and return the state after it and what was measured."""
        config, plan, began = self._config, batch.metadata, time.monotonic()
        samples, scores = self._items(batch)
        kl_coef = state.kl_coef if config.kl.target else config.kl.coef
        moments = state.rewards.including(np.array([credit.clipped(score, config) for score in scores]))
        metrics: Metrics = {"lr": plan.lr, "loss": 0.0, "grad_norm": 0.0}
        if samples:
            samples = await self._estimate(samples, plan)
            scale = config.algorithm.reward_scale
            divisor = moments.deviation if isinstance(scale, str) else scale
            earned = [
                credit.earned(sample, score, config, divisor, kl_coef)
                for sample, score in zip(samples, scores, strict=True)
            ]
            gains, targets = await credit.assign(samples, earned, config, self._custom_advantage)
            samples = [
                replace(i, advantages=a, value_targets=t) for i, a, t in zip(samples, gains, targets, strict=True)
            ]
            updates = [await self._update(part, plan, kl_coef) for part in self._minibatches(samples, plan.step)]
            metrics |= _summary([update for update in updates if update]) | _before_updates(samples, kl_coef)
        if config.kl.target and "kl_per_reply" in metrics:
            kl_coef = control.adapt_kl_coef(
                kl_coef, metrics["kl_per_reply"], config.kl.target, len(samples), config.kl.horizon
            )
        metrics["learn_seconds"] = time.monotonic() - began
        return TrainingState(step=plan.step, position=plan.position, kl_coef=kl_coef, rewards=moments), metrics

    def _items(self, batch: RolloutBatch) -> tuple[list[TrainingSample], list[Score]]:
        """An episode with no reward is outside the baseline and the loss. A filtered one is only masked."""
        samples, scores = [], []
        for number, group in enumerate(batch.groups):
            for completion, score in zip(group.completions, group.scores, strict=True):
                if group.used and score.total is not None:
                    trained = completion.sampled & (
                        completion.finish != "length" or not self._config.algorithm.overlong_filter
                    )
                    sample = TrainingSample(
                        group=number,
                        prompt_ids=group.task.prompt_ids,
                        ids=completion.ids,
                        loss_mask=trained,
                        sampler_logprobs=completion.logprobs[trained],
                        parts=completion.parts,
                    )
                    samples.append(sample)
                    scores.append(score)
        return samples, scores

    async def _estimate(self, samples: list[TrainingSample], plan: StepMetadata) -> list[TrainingSample]:
        """Add what must be known before the first update. With one update and no KL or critic, that is nothing."""
        config, live = self._config, [sample for sample in samples if sample.loss_mask.any()]
        reference, values = bool(config.kl.coef), config.critic is not None
        old = (
            config.algorithm.epochs * config.algorithm.minibatches > 1
            or values
            or (reference and (config.kl.place == "reward" or plan.renormalised))
        )
        if not (live and (old or reference)):
            return samples
        pieces = _sequences(samples)
        flat = [piece for own in pieces for piece in own]
        options = {"old": old, "reference": reference, "values": values}
        estimates = await estimate(self._learner, flat, config.sampling.temperature, options, f"of step {plan.step}")
        return [
            replace(sample, estimates=packing.joined([estimates[piece] for piece in own]))
            for sample, own in zip(samples, pieces, strict=True)
        ]

    def _minibatches(self, samples: list[TrainingSample], step: int) -> list[list[TrainingSample]]:
        """Shuffle whole groups, so that a minibatch still shares its prompts."""
        algorithm, parts = self._config.algorithm, []
        for epoch in range(algorithm.epochs):
            key = functools.cache(functools.partial(seed_of, self._config.seed, step, epoch))
            order = sorted(samples, key=lambda sample: key(sample.group)) if algorithm.minibatches > 1 else samples
            parts += [[order[n] for n in part] for part in np.array_split(range(len(order)), algorithm.minibatches)]
        return parts

    async def _update(self, samples: list[TrainingSample], plan: StepMetadata, kl_coef: float) -> UpdateResult | None:
        config, lengths = self._config, [int(sample.loss_mask.sum()) for sample in samples]
        weights = advantages.token_weights(lengths, config.algorithm.aggregation, plan.max_new_tokens)
        kl_coef = kl_coef if config.kl.place == "loss" else 0.0
        only_advantage = not (kl_coef or config.critic or config.algorithm.entropy_bonus) and isinstance(
            config.algorithm.loss, str
        )
        needed = [  # the others have no gradient, but have been counted in the weights
            replace(sample, weight=weight)
            for sample, weight in zip(samples, weights, strict=True)
            if sample.loss_mask.any() and not (only_advantage and not np.any(sample.advantages))
        ]
        if not needed:
            return None
        pieces, learner = [piece for own in _sequences(needed) for piece in own], self._learner
        update = functools.partial(
            Update,
            lr=plan.lr,
            critic_lr=plan.critic_lr,
            kl_coef=kl_coef,
            value_weight=1 / sum(lengths),
            compare_sampler=not plan.renormalised,
            policy=not config.critic or plan.step > config.critic.head_start,
        )
        answers = await learner.ask_each(
            lambda: {rank: update(batches=own, limits=learner.limits) for rank, own in _deal(learner, pieces)},
            f"an update of step {plan.step}",
        )
        sums = Counter[str]()
        for answer in answers.values():
            sums.update(answer.sums)
        return replace(answers[0], tokens=sum(answer.tokens for answer in answers.values()), sums=dict(sums))


async def estimate(
    learner: LearnerClient, samples: list[TrainingSample], temperature: float, wanted: dict[str, bool], when: str
) -> dict[TrainingSample, ModelOutputs]:
    def requests() -> dict[int, ComputeLogprobs]:
        dealt[:] = _deal(learner, samples)
        return {
            rank: ComputeLogprobs(batches=own, limits=learner.limits, temperature=temperature, **wanted)
            for rank, own in dealt
        }

    dealt: list[tuple[int, list[MicroBatch]]] = []
    found = await learner.ask_each(requests, f"the log-probs and values {when}")
    return {sample: x for rank, own in dealt for sample, x in zip(itertools.chain(*own), found[rank], strict=True)}


def _deal(learner: LearnerClient, samples: list[TrainingSample]) -> list[tuple[int, list[MicroBatch]]]:
    """Sharded learners enter collectives in every pass, so they all get the same number of batches."""
    limit, shared = learner.limits.micro_batch_tokens, learner.loaded.shared
    if learner.limits.sequence_parallel:
        return list(enumerate([packing.pack(samples, limit, shared=shared)] * learner.count))
    return list(enumerate(packing.deal(samples, limit, learner.count, shared=shared, level=learner.sharded)))


def _sequences(samples: list[TrainingSample]) -> list[list[TrainingSample]]:
    spare_groups = itertools.count(-1, -1)
    return [packing.sequences(sample, spare_groups) for sample in samples]


def _summary(updates: list[UpdateResult]) -> Metrics:
    applied = [update for update in updates if update.applied]
    metrics: Metrics = {"updates": len(applied), "skipped_updates": len(updates) - len(applied)}
    if applied:
        sums, tokens = Counter[str](), sum(update.tokens for update in applied)
        for update in applied:
            sums.update(update.sums)
        metrics |= {"loss": fmean(u.loss for u in applied), "grad_norm": fmean(u.grad_norm for u in applied)}
        metrics |= {name: total / tokens for name, total in sums.items()}
    elif updates:
        metrics |= {"loss": None, "grad_norm": None}
    return metrics


def _before_updates(samples: list[TrainingSample], kl_coef: float) -> Metrics:
    """Return how far the sampled policy was from the reference, and how well the critic foresaw the returns."""
    metrics: Metrics = {}
    gaps = [
        (sample.sampler_logprobs if sample.estimates.old is None else sample.estimates.old) - sample.estimates.reference
        for sample in samples
        if sample.estimates.reference is not None
    ]
    if gaps and np.isfinite(total := float(np.concatenate(gaps).sum(dtype=float))):
        metrics |= {"kl": total / sum(map(len, gaps)), "kl_per_reply": total / len(gaps), "kl_coef": kl_coef}
    if pairs := [(i.estimates.values, i.value_targets) for i in samples if i.estimates.values is not None]:
        metrics["explained_variance"] = advantages.explained_variance(*map(np.concatenate, zip(*pairs, strict=True)))
    return metrics
