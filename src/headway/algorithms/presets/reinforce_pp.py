"""REINFORCE++ (Hu, 2025): a token's advantage is the reward still to come, whitened over the whole step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headway.algorithms.preset import Preset, ShapedReward
from headway.algorithms.statistics import discounted_sums
from headway.types import Floats

if TYPE_CHECKING:
    from headway.config.algorithm import Algorithm


def returns(groups: list[list[ShapedReward]], settings: Algorithm) -> list[Floats]:
    return [discounted_sums(episode.per_token, settings.gamma) for group in groups for episode in group]


PRESET = Preset(
    name="reinforce++",
    settings={"advantage": "returns", "whiten": True, "clip_high": 0.2},
    kl_place="reward",
    advantages={"returns": returns},
)
