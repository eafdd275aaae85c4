"""Compute a step's advantages. The formula that `algorithm.advantage` names is in that algorithm's file.

`group` is in presets/grpo.py, `rloo` in presets/rloo.py, `returns` in presets/reinforce_pp.py and `gae` in
presets/ppo.py. Arrays hold trained tokens only, so a tool's output gets no credit and discounts nothing.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from headway.algorithms import distillation, registry, shaping, statistics
from headway.algorithms.preset import ShapedReward
from headway.algorithms.statistics import RunningMoments
from headway.types import Floats, Score, TrainingSample

if TYPE_CHECKING:
    from headway.config.algorithm import KL, Algorithm

CustomAdvantage = Callable[[Sequence[Floats]], Awaitable[list[Floats]]]
"""Run the user's own advantage function on each group's rewards."""


class Advantages:
    """Turns scores into advantages, in the way that the settings say."""

    def __init__(self, settings: Algorithm, kl: KL, custom: CustomAdvantage, teacher_weight: float = 0.0) -> None:
        self._settings = settings
        self._kl = kl
        self._custom = custom
        self._teacher_weight = teacher_weight

    async def compute(
        self, samples: list[TrainingSample], scores: list[Score], kl_coef: float, moments: RunningMoments
    ) -> tuple[list[TrainingSample], RunningMoments]:
        """Return the samples with their advantages, and the moments of all rewards so far, these included."""
        if self._settings.supervised:
            return [replace(sample, advantages=np.ones(sample.trained_tokens)) for sample in samples], moments
        rewarded = {sample: score for sample, score in zip(samples, scores, strict=True) if score.total is not None}
        credited, moments = await self._from_rewards(list(rewarded), list(rewarded.values()), kl_coef, moments)
        by_sample = dict(zip(rewarded, credited, strict=True))
        return [self._with_teacher(by_sample.get(sample) or _without_credit(sample)) for sample in samples], moments

    def _with_teacher(self, sample: TrainingSample) -> TrainingSample:
        """Add the teacher's grade of each token. It comes after whitening, so its weight is in nats."""
        if sample.teacher_logprobs is None:
            return sample
        assert sample.advantages is not None
        return replace(sample, advantages=sample.advantages + self._teacher_weight * distillation.advantages(sample))

    async def _from_rewards(
        self, samples: list[TrainingSample], scores: list[Score], kl_coef: float, moments: RunningMoments
    ) -> tuple[list[TrainingSample], RunningMoments]:
        if not samples:
            return samples, moments
        settings = self._settings
        moments = moments.including(np.array([shaping.clipped_reward(score, settings) for score in scores]))
        divisor = moments.deviation if settings.reward_scale == "running" else settings.reward_scale

        groups: dict[int, list[ShapedReward]] = {}
        for sample, score in zip(samples, scores, strict=True):
            reward = shaping.shape(sample, score, settings, divisor)
            reward = shaping.with_kl_penalty(reward, sample, self._kl, kl_coef)
            groups.setdefault(sample.group, []).append(reward)

        raw = await self._estimate(list(groups.values()))
        final = statistics.whiten(raw) if settings.whiten else raw
        return [_with_advantages(*each) for each in zip(samples, raw, final, strict=True)], moments

    async def _estimate(self, groups: list[list[ShapedReward]]) -> list[Floats]:
        if isinstance(self._settings.advantage, str):
            estimator = registry.advantage_estimators()[self._settings.advantage]
            return estimator(groups, self._settings)
        by_group = await self._custom([np.array([episode.total for episode in group]) for group in groups])
        episodes = [episode for group in groups for episode in group]
        pairs = zip(episodes, np.concatenate(by_group), strict=True)
        return [np.full(len(episode.per_token), advantage) for episode, advantage in pairs]


def _with_advantages(sample: TrainingSample, raw: Floats, final: Floats) -> TrainingSample:
    """A critic learns the returns, which are the advantages before whitening plus its own values."""
    targets = None if sample.old_values is None else raw + sample.old_values
    return replace(sample, advantages=final, value_targets=targets)


def _without_credit(sample: TrainingSample) -> TrainingSample:
    zeros = np.zeros(sample.trained_tokens)
    return _with_advantages(sample, zeros, zeros)
