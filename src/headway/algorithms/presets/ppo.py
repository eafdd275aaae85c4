"""PPO (Schulman et al., 2017): advantages by GAE from a critic's values, and the clipped loss."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from headway.algorithms.preset import LossInputs, Preset, ShapedReward
from headway.algorithms.statistics import discounted_sums
from headway.types import Floats

if TYPE_CHECKING:
    from torch import Tensor

    from headway.config.algorithm import Algorithm


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Return one episode's advantages. values[t] is read at the position that predicts token t."""
    values = values.astype(np.float64)
    next_values = np.append(values, 0.0)[1:]
    td_errors = rewards + gamma * next_values - values
    return discounted_sums(td_errors, gamma * lam)


def gae_advantages(groups: list[list[ShapedReward]], settings: Algorithm) -> list[Floats]:
    advantages = []
    for group in groups:
        for episode in group:
            values = np.zeros(0) if episode.values is None else episode.values  # None if it has no trained token
            advantages.append(gae(episode.per_token, values, settings.gamma, settings.lam))
    return advantages


def clipped_loss(tokens: LossInputs, settings: Algorithm) -> tuple[Tensor, Tensor]:
    """Return PPO's loss, which stops the gradient of a token whose ratio has moved far in the direction wanted."""
    advantages = tokens.advantages
    unclipped = -advantages * tokens.ratio
    clipped = -advantages * tokens.ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    loss = unclipped.maximum(clipped)
    if settings.dual_clip:
        capped = loss.minimum(-advantages * settings.dual_clip)
        loss = capped.where(advantages < 0, loss)
    return loss, loss != unclipped


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Return the critic's loss for each token. A `clip` of 0 turns clipping off."""
    error = (values - targets).square()
    if clip:
        clipped_values = values.clamp(old_values - clip, old_values + clip)
        error = error.maximum((clipped_values - targets).square())
    return error / 2


PRESET = Preset(
    name="ppo",
    settings={"advantage": "gae", "whiten": True, "clip_high": 0.2},
    kl_place="reward",
    advantages={"gae": gae_advantages},
    losses={"clip": clipped_loss},
)
