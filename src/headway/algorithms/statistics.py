"""Arithmetic that several algorithms share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headway.types import Floats


def all_equal(values: Floats) -> bool:
    return len(values) < 2 or bool((values == values[0]).all())


def discounted_sums(values: Floats, discount: float) -> Floats:
    """Return, for each position, the discounted sum of the values from there to the end."""
    sums = values.tolist()
    running = 0.0
    for index in reversed(range(len(sums))):
        running = sums[index] + discount * running
        sums[index] = running
    return np.array(sums, dtype=np.float64)


def whiten(episodes: Sequence[Floats]) -> list[Floats]:
    """Give the tokens of all the episodes together mean 0 and deviation 1."""
    tokens = np.concatenate([np.zeros(0), *episodes])
    if all_equal(tokens):
        return [np.zeros(len(episode)) for episode in episodes]
    mean = tokens.mean()
    deviation = np.sqrt(tokens.var(ddof=1) + 1e-8)
    return [(episode - mean) / deviation for episode in episodes]


def explained_variance(values: Floats, targets: Floats) -> float | None:
    """Return the share of the targets' variance that the values predict, or None if the targets have none."""
    if all_equal(targets):
        return None
    return float(1 - np.var(targets - values) / np.var(targets))


@dataclass(frozen=True, slots=True)
class RunningMoments:
    """The mean and spread of all the values so far, kept without the values."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # summed squared distances from the mean

    def including(self, values: Floats) -> RunningMoments:
        if not len(values):
            return self
        count = self.count + len(values)
        shift = float(values.mean()) - self.mean
        within = float(values.var()) * len(values)
        between = shift**2 * self.count * len(values) / count
        return RunningMoments(count, self.mean + shift * len(values) / count, self.squares + within + between)

    @property
    def deviation(self) -> float:
        """The standard deviation, or 1 until the values have differed."""
        spread = math.sqrt(self.squares / max(self.count - 1, 1))
        return spread if spread > 1e-8 else 1.0
