"""Choose a step's groups under `max_lag`, so that no group is ever too old to be learned from, and none is dropped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """A group that has been begun, and is in no step yet."""

    due: int  # the last step that may learn from it
    place: int
    finished: bool


def choose(candidates: Sequence[Candidate], step: int, size: int, least: int) -> list[Candidate] | None:
    """Return up to `size` finished groups, the most urgent first, or None if the step has to wait.

    It waits while it has fewer than `least`, or while the later steps could not take all the others in time.
    """
    finished = sorted(candidate for candidate in candidates if candidate.finished)
    chosen = finished[:size] + [candidate for candidate in finished[size:] if candidate.due <= step]
    if len(chosen) < least:
        return None
    left = sorted(set(candidates) - set(chosen))
    waiting_helps = False
    for earlier, candidate in enumerate(left):
        waiting_helps |= not candidate.finished
        if waiting_helps and earlier >= (candidate.due - step) * size:
            return None
    return chosen
