"""The penalty for leaving the reference model: how KL is estimated, and how its coefficient β adapts."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


def estimate(log_ratio: T, estimator: str, library: Any) -> T:
    """Estimate KL(policy ‖ reference) for each token, from its log-prob less the reference's.

    `library` is numpy or torch, whichever `log_ratio` belongs to.
    """
    value: Any = log_ratio
    if estimator == "k3":
        value = library.clip(value, -20, 20)
        value = library.expm1(-value) + value
    elif estimator == "k2":
        value = value * value / 2
    return value  # type: ignore[no-any-return]


def adapt_coef(coef: float, observed: float, target: float, episodes: int, horizon: int) -> float:
    """Return the next β, by the proportional controller of Ziegler et al. (2019)."""
    error = max(-0.2, min(0.2, observed / target - 1))
    return coef * max(0.5, 1 + error * episodes / horizon)  # a step far larger than the horizon must not flip the sign
