"""From an episode's score to the rewards that its advantages are computed from: clip, scale, and charge for KL."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from headway.algorithms import kl
from headway.algorithms.preset import ShapedReward
from headway.types import Score, TrainingSample

if TYPE_CHECKING:
    from headway.config.algorithm import KL, Algorithm


def clipped_reward(score: Score, settings: Algorithm) -> float:
    assert score.total is not None
    limit = settings.reward_clip or np.inf
    return float(np.clip(score.total, -limit, limit))


def shape(sample: TrainingSample, score: Score, settings: Algorithm, divisor: float) -> ShapedReward:
    """Clip and scale a reward, and spread it over the sample's trained tokens."""
    clipped = clipped_reward(score, settings)
    total = clipped / divisor
    per_token = np.zeros(sample.trained_tokens)
    if sample.trained_tokens:
        if score.per_token is not None:
            share_left_by_clip = clipped / score.total if score.total else 1.0
            per_token += score.per_token * share_left_by_clip / divisor
        per_token[-1] += total - per_token.sum()
    return ShapedReward(total, per_token, sample.old_values)


def with_kl_penalty(reward: ShapedReward, sample: TrainingSample, settings: KL, coef: float) -> ShapedReward:
    """Take β × KL off each token's reward, if the penalty belongs in the reward and not in the loss."""
    if not coef or settings.place != "reward" or not sample.trained_tokens:
        return reward
    assert sample.old_logprobs is not None and sample.ref_logprobs is not None
    log_ratio = sample.old_logprobs.astype(float) - sample.ref_logprobs
    penalty = coef * kl.estimate(log_ratio, settings.estimator, np)
    return ShapedReward(reward.total - float(penalty.sum()), reward.per_token - penalty, reward.values)
