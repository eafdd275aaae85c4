"""The figures that the live displays show: the one that leads, each reward, and each evaluation set."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from headway.events import Metrics

_LEADS = ("reward", "teacher_kl", "loss")  # the first that a run has is the one to watch
_FORMATS = {
    "reward": ".3f",
    "teacher_kl": ".4f",
    "eval_reward": ".3f",
    "eval_win_rate": ".2f",
    "loss": ".4f",
    "eval_loss": ".4f",
    "kl": ".4f",
    "length_mean": ".0f",
}
_OF_A_SET = re.compile(r"eval/([^/]+)/(?:reward|pass@(\d{1,9}))")  # and not of a breakdown
_RECENT = 40  # steps in a curve
_MOST_ROWS = 8  # of rewards, and again of sets, so that a panel fits on a screen
_MOST_PASSES = 4


class Row(NamedTuple):
    """One labelled line of a panel."""

    label: str
    text: str
    curve: Sequence[float] = ()


class Figures:
    """Keeps the recent values of a run's figures, and words them."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[float]] = {}
        self._latest: Metrics = {}
        self._evaluated: Metrics = {}  # the newest line that has an evaluation set

    def note(self, metrics: Metrics) -> None:
        self._latest = metrics
        if any(map(_OF_A_SET.fullmatch, metrics)):
            self._evaluated = metrics
        for name, value in metrics.items():
            if (name in _LEADS or name.startswith("rewards/")) and value is not None and math.isfinite(value):
                self._recent.setdefault(name, deque(maxlen=_RECENT)).append(value)

    def summary(self, *, each_reward: bool) -> list[str]:
        """Return the newest step's figures, the leading one first. `each_reward` puts its parts after the total."""
        metrics = self._latest
        names = [name for name in _FORMATS if metrics.get(name) is not None]
        names.sort(key=lambda name: name != self._lead_name())
        texts = {name: f"{name} {metrics[name]:{_FORMATS[name]}}" for name in names}
        if each_reward and "reward" in texts and (rows := self.rewards()):
            parts = ", ".join(f"{row.label} {row.text}".strip() for row in rows)
            texts["reward"] += f" ({parts})"
        return list(texts.values())

    def lead(self) -> Row | None:
        """Return the figure to watch: the reward, or in a run without one the KL to the teacher, or the loss."""
        name = self._lead_name()
        return self._row(name, name, _FORMATS[name]) if name else None

    def rewards(self) -> list[Row]:
        """Return a row for each reward, unless there is only one, which the total already shows."""
        names = [name for name in self._recent if name.startswith("rewards/")]
        rows = [self._row(name, name.removeprefix("rewards/"), _FORMATS["reward"]) for name in names]
        return _bounded(rows, "rewards") if len(rows) > 1 else []

    def sets(self) -> list[Row]:
        """Return a row for each set of the newest evaluation."""
        passes: dict[str, list[int]] = {}
        for match in filter(None, map(_OF_A_SET.fullmatch, self._evaluated)):
            passes.setdefault(match[1], []).extend([int(match[2])] if match[2] else [])
        rows = [Row(f"eval {name}", self._set_text(name, sorted(ks))) for name, ks in passes.items()]
        return _bounded(rows, "sets")

    def _lead_name(self) -> str | None:
        return next((name for name in _LEADS if name in self._recent), None)

    def _row(self, name: str, label: str, form: str) -> Row:
        value = self._latest.get(name)
        return Row(label, "-" if value is None else f"{value:{form}}", self._recent[name])

    def _set_text(self, name: str, ks: list[int]) -> str:
        def value(measure: str) -> float | None:
            return self._evaluated.get(f"eval/{name}/{measure}")

        parts = []
        if (reward := value("reward")) is not None:
            low, high = value("reward_low"), value("reward_high")
            interval = "" if low is None or high is None else f" (95%: {low:.3f} to {high:.3f})"
            parts.append(f"reward {reward:.3f}{interval}")
        if ks == [1]:  # with one reply it repeats a right-or-wrong reward, and says nothing of a graded one
            ks = []
        for k in ks[:1] + ks[1:][1 - _MOST_PASSES :]:  # the smallest, and the largest few
            if (share := value(f"pass@{k}")) is not None:
                parts.append(f"pass@{k} {share:.3f}")
        return ", ".join(parts) or "no reward"


def has_evaluation(metrics: Metrics) -> bool:
    return any(name.startswith(("eval_", "eval/")) for name in metrics)


def _bounded(rows: list[Row], noun: str) -> list[Row]:
    if len(rows) <= _MOST_ROWS:
        return rows
    shown = rows[: _MOST_ROWS - 1]
    return [*shown, Row("", f"and {len(rows) - len(shown)} more {noun} in the report")]
