"""The quantities that change from step to step: the learning rate, β and the scale of rewards."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from headway.config.tables import Optimizer
from headway.types import Floats

T = TypeVar("T")


def lr_factor(optimizer: Optimizer, step: int, steps: int, warmup: int) -> float:
    """Return the share of the peak rate for a step, counted from 1. No step has a rate of 0."""
    if step <= warmup:
        return step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optimizer.schedule]
    return 1 - (1 - left) * (1 - optimizer.final_lr_share)


def kl(difference: T, estimator: str, xp: Any) -> T:
    """Estimate KL(policy ‖ reference) from logprob − reference logprob. xp is numpy or torch."""
    d: Any = difference
    if estimator == "k3":
        d = xp.clip(d, -20, 20)
        d = xp.expm1(-d) + d
    elif estimator == "k2":
        d = d * d / 2
    return d  # type: ignore[no-any-return]


def adapt_kl_coef(coef: float, observed: float, target: float, episodes: int, horizon: int) -> float:
    error = max(-0.2, min(0.2, observed / target - 1))
    return coef * max(0.5, 1 + error * episodes / horizon)  # a step far larger than the horizon must not flip the sign


@dataclass(frozen=True, slots=True)
class RunningMoments:
    """The running mean and spread of all rewards so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # summed squared distances from the mean

    def including(self, values: Floats) -> RunningMoments:
        if not len(values):
            return self
        count, shift = self.count + len(values), float(values.mean()) - self.mean
        squares = self.squares + float(values.var()) * len(values) + shift**2 * self.count * len(values) / count
        return RunningMoments(count, self.mean + shift * len(values) / count, squares)

    @property
    def deviation(self) -> float:
        """1 until rewards have differed."""
        spread = math.sqrt(self.squares / max(self.count - 1, 1))
        return spread if spread > 1e-8 else 1.0
