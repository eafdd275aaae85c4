"""What an evaluation's scores come to: for all prompts, for each set, and for each value of a column.

The prompt is the unit. An episode without a reward is left out, and so is a prompt that has no other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from headway.config.evaluation import Eval
from headway.events import Metrics
from headway.types import Group
from headway.utils import estimators
from headway.utils.text import printable, redact, scrub

MOST_VALUES = 20  # of the column `by`, in one set
_OTHER_VALUES = "(other)"
_NO_VALUE = "(none)"
_LONGEST_LABEL = 60
_ROUNDING = 1e-9  # weights of 0.7, 0.2 and 0.1 add up to just under 1
_NEARLY_ALL = 0.9
_FEW = 0.1


class EvalSummary:
    """The figures of one evaluation. docs/evaluation.md says what each means."""

    def __init__(self, groups: Sequence[Group], settings: Eval) -> None:
        self._groups = groups
        self._settings = settings
        self.solved_at = 1.0 if settings.solved_at is None else settings.solved_at
        self._rewards_seen = {reward for rewards in _rewards_of(groups) for reward in rewards}
        self._unit_range = all(0 <= reward <= 1 + _ROUNDING for reward in self._rewards_seen)

        self.overall = self._figures(groups)
        self.sets: dict[str, dict[str, Any]] = {}
        for name, members in _grouped(groups, [str(group.task.eval_set) for group in groups]).items():
            self.sets[name] = self._figures(members)
            if settings.by and any(settings.by in group.task.columns for group in members):
                parts = _by_value(members, settings.by)
                self.sets[name]["by"] = {value: self._figures(part) for value, part in parts.items()}

    def metrics(self) -> Metrics:
        """Return each set's figures under the names that they have in a step's line."""
        line: Metrics = {}
        for name, figures in self.sets.items():
            line |= {f"eval/{name}/{key}": value for key, value in figures.items() if key != "by"}
            for value, part in figures.get("by", {}).items():
                for key in ("reward", f"pass@{self._settings.samples}"):
                    line[f"eval/{name}/{key}/{self._settings.by}={value}"] = part[key]
        return line

    def doubt(self) -> str | None:
        """Return a warning if the rewards do not look as if 1 meant solved, and the user has not said what does."""
        if self._settings.solved_at is not None or self._settings.greedy:
            return None
        seen = self._rewards_seen
        goes_higher = any(reward > self.solved_at + _ROUNDING for reward in seen)
        is_graded_below = len(seen) > 2 and not any(map(self._solves, seen))
        if not (goes_higher or is_graded_below):
            return None
        return (
            f"A reply counts as solved at a reward of 1, but the rewards run from {min(seen):.4g} to {max(seen):.4g}. "
            "pass@k and the shares solved depend on that. Set eval.solved_at to the reward of a right answer."
        )

    def advice(self) -> str | None:
        """Answer in one line whether RL has anything to learn from. A greedy evaluation cannot tell."""
        if self._settings.greedy or not self._rewards_seen:
            return None
        if self._settings.samples == 1:
            return "One reply to each prompt cannot show whether there is anything to learn from. Try eval.samples = 8."
        always, sometimes, never = (self.overall[f"{often}_solved"] for often in ("always", "sometimes", "never"))
        if sometimes >= _FEW:
            return f"There is something to learn from: {sometimes:.0%} of the prompts are solved only sometimes."

        if never >= _NEARLY_ALL:
            finding = f"{never:.0%} of the prompts are never solved"
            remedy = 'Warm up with algorithm = "sft", or add easier prompts.'
        elif always >= _NEARLY_ALL:
            finding = f"{always:.0%} of the prompts are always solved"
            remedy = "Use harder prompts."
        else:
            finding = f"Only {sometimes:.0%} of the prompts are solved sometimes, and the rest always or never"
            remedy = "Raise the temperature, or add prompts of middling difficulty."
        varied = fmean(len(set(rewards)) > 1 for rewards in _rewards_of(self._groups))
        if varied >= _FEW:
            return f"{finding}, so RL would learn mostly from partial rewards, which vary on {varied:.0%}. {remedy}"
        return f"{finding}, so RL has little to learn from. {remedy}"

    def _solves(self, reward: float) -> bool:
        return reward >= self.solved_at - _ROUNDING

    def _figures(self, groups: Sequence[Group]) -> dict[str, Any]:
        samples = self._settings.samples
        by_prompt = _rewards_of(groups)
        means = [fmean(rewards) for rewards in by_prompt]
        low, high = estimators.mean_interval(means, unit_range=self._unit_range) or (None, None)
        figures = {"prompts": len(by_prompt), "reward": _mean(means), "reward_low": low, "reward_high": high}

        counts = [(len(rewards), sum(map(self._solves, rewards))) for rewards in by_prompt]
        for k in estimators.ks_up_to(samples):
            estimates = (estimators.pass_at_k(scored, solved, k) for scored, solved in counts if scored >= k)
            figures[f"pass@{k}"] = _mean(estimates)
        if samples > 1:
            figures[f"mean@{samples}"] = _mean(solved / scored for scored, solved in counts)
            figures["always_solved"] = _mean(solved == scored for scored, solved in counts)
            figures["sometimes_solved"] = _mean(0 < solved < scored for scored, solved in counts)
            figures["never_solved"] = _mean(solved == 0 for _, solved in counts)
        return figures


def _rewards_of(groups: Sequence[Group]) -> list[list[float]]:
    """Return the rewards of each prompt that has any."""
    by_prompt = ([score.total for score in group.scores if score.total is not None] for group in groups)
    return [rewards for rewards in by_prompt if rewards]


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _grouped(groups: Sequence[Group], labels: Sequence[str]) -> dict[str, list[Group]]:
    found: dict[str, list[Group]] = {}
    for group, label in zip(groups, labels, strict=True):
        found.setdefault(label, []).append(group)
    return found


def _by_value(groups: Sequence[Group], column: str) -> dict[str, list[Group]]:
    """Split the groups by a column, in the order of its values. Of too many values, the rarest are put together."""
    labels = [_label(group.task.columns.get(column)) for group in groups]
    counts = Counter(labels)
    if len(counts) > MOST_VALUES:
        commonest = dict(counts.most_common(MOST_VALUES - 1))
        labels = [label if label in commonest else _OTHER_VALUES for label in labels]
    parts = _grouped(groups, labels)
    return {label: parts[label] for label in sorted(parts, key=_order)}


def _label(value: object) -> str:
    """Return a column's value as part of a metric's name, which is one short line."""
    text = "" if value is None else " ".join(redact(str(value))[:1000].split())
    return printable(scrub(text))[:_LONGEST_LABEL] or _NO_VALUE


def _order(label: str) -> tuple[int, float, str]:
    """Numbers come first, by their size, and then text."""
    if label.removeprefix("-").replace(".", "", 1).isdecimal():
        return 0, float(label), label
    return 2 if label in (_NO_VALUE, _OTHER_VALUES) else 1, 0, label
