"""RLOO (Ahmadian et al., 2024): a completion's baseline is the mean reward of the rest of its group."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headway.algorithms.preset import Preset, ShapedReward
from headway.algorithms.presets import grpo
from headway.types import Floats

if TYPE_CHECKING:
    from headway.config.algorithm import Algorithm


def subtract_mean_of_others(rewards: Floats) -> Floats:
    """Return each reward less the mean of the others. That is GRPO's advantage times n / (n − 1)."""
    others = max(len(rewards) - 1, 1)  # failures may have left a group with one episode
    return grpo.subtract_mean(rewards) * (len(rewards) / others)


def leave_one_out_advantages(groups: list[list[ShapedReward]], settings: Algorithm) -> list[Floats]:
    return grpo.group_advantages(groups, settings, baseline=subtract_mean_of_others)


PRESET = Preset(
    name="rloo",
    settings={"advantage": "rloo", "ratio": "product", "aggregation": "sequence", "clip_high": 0.2},
    kl_place="reward",
    advantages={"rloo": leave_one_out_advantages},
)
