"""Decide what each token earned: scale the rewards, charge for KL, and turn the result into advantages."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headway.algorithms import advantages, control
from headway.config.config import Config
from headway.protocol import TrainingSample
from headway.types import Floats, Score

Custom = Callable[[Sequence[Floats]], Awaitable[list[Floats]]]


@dataclass(frozen=True, slots=True, eq=False)
class ShapedReward:
    """One episode's reward after scaling and KL."""

    total: float
    per_token: Floats  # over its trained tokens; whatever belongs to no token lies on the last


def clipped(score: Score, config: Config) -> float:
    assert score.total is not None
    limit = config.algorithm.reward_clip or np.inf
    return float(np.clip(score.total, -limit, limit))


def earned(sample: TrainingSample, score: Score, config: Config, divisor: float, kl_coef: float) -> ShapedReward:
    total, per_token = clipped(score, config) / divisor, np.zeros(int(sample.loss_mask.sum()))
    if not len(per_token):
        return ShapedReward(total, per_token)
    if score.per_token is not None:
        shrink = clipped(score, config) / score.total if score.total else 1.0
        per_token += score.per_token * shrink / divisor
    per_token[-1] += total - per_token.sum()
    if kl_coef and config.kl.place == "reward":
        assert sample.estimates.old is not None and sample.estimates.reference is not None
        penalty = kl_coef * control.kl(
            sample.estimates.old.astype(float) - sample.estimates.reference, config.kl.estimator, np
        )
        return ShapedReward(total - float(penalty.sum()), per_token - penalty)
    return ShapedReward(total, per_token)


async def assign(
    samples: Sequence[TrainingSample], rewards: Sequence[ShapedReward], config: Config, custom: Custom
) -> tuple[list[Floats], list[Floats | None]]:
    """Return each sample's advantages and value targets, one a trained token."""
    algorithm = config.algorithm
    targets: list[Floats | None] = [None] * len(samples)
    if algorithm.advantage == "gae":
        gains = []
        for number, (sample, reward) in enumerate(zip(samples, rewards, strict=True)):
            values = np.zeros(0) if sample.estimates.values is None else sample.estimates.values
            gain, targets[number] = advantages.gae(reward.per_token, values, algorithm.gamma, algorithm.lam)
            gains.append(gain)
    elif algorithm.advantage == "returns":
        gains = [advantages.returns(reward.per_token, algorithm.gamma) for reward in rewards]
    else:
        totals = np.array([reward.total for reward in rewards])
        sizes = [len(list(members)) for _, members in itertools.groupby(samples, key=lambda sample: sample.group)]
        groups = np.split(totals, np.cumsum(sizes)[:-1])
        centred = [_centre(group, totals, config) for group in groups] if algorithm.grouped else await custom(groups)
        gains = [np.full(len(r.per_token), gain) for r, gain in zip(rewards, np.concatenate(centred), strict=True)]
    return advantages.whiten(gains) if algorithm.whiten else gains, targets


def _centre(group: Floats, everything: Floats, config: Config) -> Floats:
    centred = advantages.centre(group, leave_one_out=config.algorithm.advantage == "rloo")
    if config.algorithm.scale == "none":
        return centred
    return centred / advantages.deviation(group if config.algorithm.scale == "group" else everything)
