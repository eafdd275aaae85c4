"""The learning rate of each step."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headway.config.algorithm import Critic
    from headway.config.tables import Optimizer


def policy_lr(optimizer: Optimizer, step: int, steps: int) -> float:
    warmup = max(optimizer.warmup_steps, round(optimizer.warmup_share * steps))
    return (optimizer.lr or 0.0) * lr_factor(optimizer, step, steps, warmup)


def critic_lr(critic: Critic | None, optimizer: Optimizer, step: int, steps: int) -> float:
    """The critic has a peak rate and a warm-up of its own, and the policy's schedule."""
    if critic is None:
        return 0.0
    return (critic.lr or 0.0) * lr_factor(optimizer, step, steps, critic.warmup_steps)


def lr_factor(optimizer: Optimizer, step: int, steps: int, warmup: int) -> float:
    """Return the share of the peak rate for a step, counted from 1. No step has a rate of 0."""
    if step <= warmup:
        return step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optimizer.schedule]
    return 1 - (1 - left) * (1 - optimizer.final_lr_share)
