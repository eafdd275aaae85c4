"""Estimates from a sample: pass@k, and 95% intervals for a mean and for a paired difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
_PSEUDO = _Z**2 / 2  # observations that Agresti and Coull add at each end of the range


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float

    def clipped(self, low: float, high: float) -> Interval:
        return Interval(max(self.low, low), min(self.high, high))


def pass_at_k(samples: int, solved: int, k: int) -> float:
    """Return the chance that k of these samples, drawn without replacement, hold a solved one.

    That is an unbiased estimate of pass@k (Chen et al., 2021). It needs k <= samples.
    """
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def ks_up_to(samples: int) -> list[int]:
    """Return 1, 2, 4 and so on, and `samples` itself."""
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def mean_interval(values: Sequence[float], *, unit_range: bool) -> Interval | None:
    """Return an interval for the mean of what the values were drawn from, or None if they cannot give one.

    With `unit_range`, no value can lie outside 0 to 1. Otherwise the range is taken to be the one that was seen.
    """
    if not values:
        return None
    if unit_range:
        return _with_pseudo_observations(values, 0, 1).clipped(0.0, 1.0)
    if min(values) == max(values):  # nothing shows how far another value might be
        return None
    return _within_seen_range(values, min(values), max(values))


def difference_interval(differences: Sequence[float], *, unit_range: bool) -> Interval | None:
    """Return an interval for the mean of paired differences, or None if they cannot give one.

    With `unit_range`, each is the difference of two values from 0 to 1. The range is taken to be the largest
    difference seen, in either direction, so a small gain on every pair counts and a gain on very few pairs does not.
    """
    largest = max(map(abs, differences), default=0)
    if largest and len(differences) > 1:
        interval = _within_seen_range(differences, -largest, largest)
    elif differences and unit_range:
        interval = _with_pseudo_observations(differences, -1, 1)
    else:
        return None
    return interval.clipped(-1.0, 1.0) if unit_range else interval


def t_quantile(degrees: int) -> float:
    """Return the 97.5% point of Student's t, to about 0.1% (Abramowitz and Stegun, 26.7.5)."""
    if degrees == 1:
        return math.tan(0.475 * math.pi)
    if degrees == 2:
        return 0.95 / math.sqrt(2 * 0.975 * 0.025)
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(term / degrees**power for power, term in enumerate(terms))


def _with_pseudo_observations(values: Sequence[float], least: float, most: float) -> Interval:
    """Return the interval of Agresti and Coull (1998), for values of any range and with Student's quantile.

    It counts about two more observations at each end of the range. So it does not shrink to a point when every
    value is the same, as the usual interval does.
    """
    count = len(values) + 2 * _PSEUDO
    centre = (math.fsum(values) + _PSEUDO * (least + most)) / count
    squares = math.fsum((value - centre) ** 2 for value in values)
    squares += _PSEUDO * ((least - centre) ** 2 + (most - centre) ** 2)
    margin = t_quantile(round(count) - 1) * math.sqrt(squares) / count
    return Interval(centre - margin, centre + margin)


def _within_seen_range(values: Sequence[float], least: float, most: float) -> Interval:
    """Like `_with_pseudo_observations`, but never narrower than Student's: a few values understate their range."""
    adjusted = _with_pseudo_observations(values, least, most)
    mean = fmean(values)
    margin = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Interval(min(adjusted.low, mean - margin), max(adjusted.high, mean + margin))
