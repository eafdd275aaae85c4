"""GRPO (Shao et al., 2024): a completion's advantage is its reward less the mean reward of its group.

The loss is PPO's clipped loss. The defaults of the `algorithm` table are this preset's; three are not the paper's:
advantages are not divided by the group's standard deviation unless `scale` asks for it, the loss is averaged over
tokens, and the upper clip is 0.28.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from headway.algorithms.preset import Preset, ShapedReward
from headway.algorithms.statistics import all_equal
from headway.types import Floats

if TYPE_CHECKING:
    from headway.config.algorithm import Algorithm

_EPSILON = 1e-4  # as in TRL


def subtract_mean(rewards: Floats) -> Floats:
    """Return each reward less the group's mean. A tied group gives exactly 0, with no rounding error to learn from."""
    if all_equal(rewards):
        return np.zeros(len(rewards))
    centred: Floats = rewards - rewards.mean()
    return centred


def deviation(rewards: Floats) -> float:
    """Return what `algorithm.scale` divides by."""
    if all_equal(rewards):
        return _EPSILON
    return float(rewards.std(ddof=1)) + _EPSILON


def group_advantages(
    groups: list[list[ShapedReward]], settings: Algorithm, baseline: Callable[[Floats], Floats] = subtract_mean
) -> list[Floats]:
    """Give every token of a completion the same advantage: how much better it scored than its group."""
    step_rewards = np.array([episode.total for group in groups for episode in group])
    advantages: list[Floats] = []
    for group in groups:
        rewards = np.array([episode.total for episode in group])
        centred = baseline(rewards)
        if settings.scale == "group":
            centred = centred / deviation(rewards)
        elif settings.scale == "batch":
            centred = centred / deviation(step_rewards)
        for episode, advantage in zip(group, centred, strict=True):
            advantages.append(np.full(len(episode.per_token), advantage))
    return advantages


PRESET = Preset(name="grpo", advantages={"group": group_advantages})
