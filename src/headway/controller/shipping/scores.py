"""The scores in a model card."""

from __future__ import annotations

import re
from pathlib import Path

from headway.controller.shipping.markdown import code, table
from headway.events import Metrics
from headway.store import metrics
from headway.store.evaluations import Evaluations

_BOUNDS = ("_low", "_high")  # of a score's interval
_NO_SCORE = re.compile(r"^eval_(seconds|episodes|\w+_tokens|length_max|reward_std|tied)$|/mean@\d+$|_solved$")
_SAMPLING = {"eval.samples", "eval.temperature", "eval.by", "device"}  # what `headway eval` may have been given


def columns(run: Path, step: int) -> dict[str, Metrics]:
    """Return the evaluations to show side by side, by their headings. Every source of scores is added here.

    They are the run's first, that of the exported step or else of the last one before it that has one, and the newest
    that `headway eval` made of these weights with the run's own prompts and rewards.
    """
    evaluated = [line for line in metrics.read(run) if line["step"] <= step and _scores(line)]
    shown = {f"step {line['step']}": _scores(line) for line in evaluated[:1] + evaluated[-1:]}
    own = [record for record in Evaluations(run).of_step(step) if _SAMPLING.issuperset(record.overrides)]
    if own and "sets" in (result := own[-1].result):
        how = f"sampled at temperature {result['temperature']:g}" if result["temperature"] else "greedy"
        figures = {f"eval/{name}/{key}": x for name, each in result["sets"].items() for key, x in each.items()}
        heading = f"step {step}" if how == "greedy" and f"step {step}" not in shown else f"step {step}, {how}"
        scores = _scores({"eval_reward": result["reward"], **figures})
        if not scores.items() <= shown.get(f"step {step}", {}).items():
            shown[heading] = scores
    return shown


def section(run: Path, step: int) -> str:
    """Return the Markdown under the heading "Scores"."""
    shown = columns(run, step)
    if not shown:
        return "The run evaluated no held-out prompts."
    names = dict.fromkeys(name for scores in shown.values() for name in scores)
    bounds = {name + suffix for name in names for suffix in _BOUNDS}
    rows = [[code(name), *(_cell(scores, name) for scores in shown.values())] for name in names if name not in bounds]
    text = "On held-out prompts."
    if bounds & names.keys():
        text += " A 95% interval is in brackets."
    if f"step {step}" not in shown:
        text += f" Training did not evaluate the exported step, {step}."
    return f"{text}\n\n{table(['metric', *shown], rows)}"


def _scores(line: Metrics) -> Metrics:
    is_score = {name for name in line if name.startswith(("eval_", "eval/")) and not _NO_SCORE.search(name)}
    return {name: x for name, x in line.items() if name in is_score and isinstance(x, int | float)}


def _cell(scores: Metrics, name: str) -> str:
    if name not in scores:
        return ""
    low, high = (scores.get(name + suffix) for suffix in _BOUNDS)
    interval = "" if low is None or high is None else f" ({_number(low)} to {_number(high)})"
    return _number(scores[name]) + interval


def _number(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 0.001 else f"{value:.4f}".rstrip("0").rstrip(".")
