"""Compare the journal's scores with new ones. It keeps a few numbers for each step, and a few episodes in all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headway import content
from headway.controller.rescoring.onset import onset
from headway.types import Group, Score
from headway.utils.text import redact, shorten

_EXAMPLES = 5
_LONGEST_TEXT = 2000


@dataclass(slots=True)
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: float | None) -> None:
        if value is not None:
            self.total += value
            self.count += 1

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class _Tally:
    """The counts and means of one step, or of all."""

    def __init__(self) -> None:
        names = ("episodes", "changed", "failed", "groups", "reranked_groups", "reversed_groups")
        self.counts = dict.fromkeys(names, 0)
        self._old = _Mean()
        self._new = _Mean()

    def add(self, old: Sequence[Score], new: Sequence[Score]) -> None:
        counts = self.counts
        for before, after in zip(old, new, strict=True):
            self._old.add(before.total)
            self._new.add(after.total)
            counts["episodes"] += 1
            counts["changed"] += _order(before.total, after.total) != 0
            counts["failed"] += after.failure is not None
        orders = {
            (_order(old[i].total, old[j].total), _order(new[i].total, new[j].total))
            for i, j in itertools.combinations(range(len(old)), 2)
        }
        counts["groups"] += 1
        counts["reranked_groups"] += any(before != after for before, after in orders)
        counts["reversed_groups"] += bool(orders & {(1, -1), (-1, 1)})

    def figures(self) -> dict[str, Any]:
        return self.counts | {"old_reward": self._old.value, "new_reward": self._new.value}


class Comparison:
    """Takes each group with its new scores, in the order of the steps."""

    def __init__(self) -> None:
        self._all = _Tally()
        self._steps: dict[int, _Tally] = {}
        self._moved: list[tuple[float, dict[str, Any]]] = []  # the furthest first
        self._first_failure: dict[str, Any] | None = None

    def add(self, step: int, number: int, old: Group, new: Sequence[Score]) -> None:
        self._all.add(old.scores, new)
        self._steps.setdefault(step, _Tally()).add(old.scores, new)

        distances = [_distance(before.total, after.total) for before, after in zip(old.scores, new, strict=True)]
        furthest = distances.index(max(distances))  # one from each group, so that they are not all alike
        least = self._moved[-1][0] if len(self._moved) == _EXAMPLES else 0.0
        if distances[furthest] > least:
            moved = [*self._moved, (distances[furthest], _example(step, number, old, new, furthest))]
            self._moved = sorted(moved, key=lambda entry: -entry[0])[:_EXAMPLES]
        for index, score in enumerate(new):
            if score.failure and score.parts and not self._first_failure:
                self._first_failure = _example(step, number, old, new, index)

    def result(self) -> dict[str, Any]:
        """Return the figures, as `headway rescore --json` prints them."""
        steps = [{"step": step} | tally.figures() for step, tally in self._steps.items()]
        rise = onset([line["changed"] / line["episodes"] for line in steps], [line["groups"] for line in steps])
        return self._all.figures() | {
            "first_changed_step": next((line["step"] for line in steps if line["changed"]), None),
            "first_reranked_step": next((line["step"] for line in steps if line["reranked_groups"]), None),
            "rising_from_step": None if rise is None else steps[rise]["step"],
            "steps": steps,
            "moved_most": [example for _, example in self._moved],
            "first_failure": self._first_failure,
        }


def _order(a: float | None, b: float | None) -> int | None:
    """Return -1, 0 or 1 as `a` is below, equal to or above `b`, or None if only one is a score.

    Sums in another order differ in their last bits, which is no change.
    """
    if a is None or b is None:
        return 0 if a is b else None
    if math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12):
        return 0
    return -1 if a < b else 1


def _distance(old: float | None, new: float | None) -> float:
    """Return how far a reward moved. One that came or went counts for less than any that moved."""
    if _order(old, new) == 0:
        return 0.0
    return math.ulp(0) if old is None or new is None else abs(new - old)


def _example(step: int, number: int, old: Group, new: Sequence[Score], index: int) -> dict[str, Any]:
    prompt = content.text_of(old.task.messages[-1].get("content"), content.SHOWN)
    return {
        "step": step,
        "group": number,
        "row": old.task.row,
        "prompt": redact(shorten(prompt, _LONGEST_TEXT)),
        "text": redact(shorten(old.texts[index], _LONGEST_TEXT)),
        "old_reward": old.scores[index].total,
        "new_reward": new[index].total,
        "old_rewards": dict(old.scores[index].parts),
        "new_rewards": dict(new[index].parts),
        "failure": new[index].failure,
    }
