"""Find the step at which the share of changed episodes begins to grow.

A fixed reward disagrees with the old one now and then from the start. It is once the policy exploits the old reward
that the two disagree more and more, so the first change is often much earlier than the harm.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

_EVIDENCE = 5.0  # the log of the likelihood ratio from which a rise is not taken for chance


def onset(shares: Sequence[float], groups: Sequence[int]) -> int | None:
    """Return the index of the first step of the earliest lasting rise, or None if the share does not rise.

    The steps are split where a higher share after than before fits best, and then the earlier part again. The episodes
    of one prompt tend to change together, so a step counts as only as many trials as it has groups.
    """
    found = None
    end = len(shares)
    while (split := _best_rise(shares[:end], groups[:end])) is not None:
        found = end = split
    while found and found > 1 and shares[found - 1] > sum(shares[: found - 1]) / (found - 1) + 1e-9:
        found -= 1  # the foot of the rise is too low to be told from chance by itself
    return found


def _best_rise(shares: Sequence[float], groups: Sequence[int]) -> int | None:
    all_hits = sum(share * count for share, count in zip(shares, groups, strict=True))
    all_trials = sum(groups)
    best, most = None, _EVIDENCE
    hits = 0.0
    trials = 0
    for split in range(1, len(shares)):
        hits += shares[split - 1] * groups[split - 1]
        trials += groups[split - 1]
        if hits / trials >= all_hits / all_trials:
            continue
        gain = _fit(hits, trials) + _fit(all_hits - hits, all_trials - trials) - _fit(all_hits, all_trials)
        if gain > most:
            best, most = split, gain
    return best


def _fit(hits: float, trials: int) -> float:
    """Return the log-likelihood of so many hits at their own rate."""
    return sum(count * math.log(count / trials) for count in (hits, trials - hits) if count > 1e-9)
