"""Tell from a run's metrics that training has made the model worse, and when it was last sound.

Each sign compares the newest steps with those just before them. It is made to stay quiet through noise and through
ordinary learning, so it needs a change that is large, sudden and lasting.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, pvariance

from headway.events import Metrics

_LASTING = 3  # steps that must all show a sign
_SUDDEN = 10  # steps within which it must have begun
_BASELINE = 10  # steps before those, with which they are compared
_ERRORS = 4.0  # standard errors by which two means must differ; many, since every step looks again

_TOO_FAST = "Lower optimizer.lr, or add a KL penalty with kl.coef."


@dataclass(frozen=True, slots=True)
class Collapse:
    """One sign of collapse."""

    kind: str
    summary: str
    advice: str
    last_good: int  # the newest step whose weights are not known to have it


def in_steps(lines: Sequence[Metrics], prompts: int, *, supervised: bool, adaptive: bool = False) -> Collapse | None:
    """Return the first sign that the newest training lines show. Each is of `prompts` prompts.

    An `adaptive` curriculum lowers the reward by leaving out what is solved, so then its fall is no sign.
    """
    for count in range(min(_SUDDEN, len(lines) - 1), _LASTING - 1, -1):  # the earliest onset first
        before, after = lines[-count - _BASELINE : -count], lines[-count:]
        if found := _sign(before, after, prompts, supervised, adaptive):
            kind, summary = found
            # A step is sampled, and its loss measured, with the weights of the step before it.
            last_good = before[-1]["step"] - 1 - before[-1].get("lag", 0)
            return Collapse(kind, f"Since step {after[0]['step']}, {summary}.", _TOO_FAST, last_good)
    return None


def in_evaluations(evaluated: Sequence[Metrics], lines: Sequence[Metrics], prompts: int) -> Collapse | None:
    """Return a collapse if the held-out reward has fallen off a cliff, or has fallen while training's has risen.

    `evaluated` are the lines that have an evaluation, and `lines` those of all the training steps.
    """
    return _held_out_cliff(evaluated) or _overfitting(evaluated, lines, prompts)


def _held_out_cliff(evaluated: Sequence[Metrics]) -> Collapse | None:
    """An evaluation has many more prompts than a step, so it shows a fall that the steps are too noisy for."""
    if len(evaluated) < 2:
        return None
    earlier, newest = evaluated[-2:]
    was, now = earlier["eval_reward"], newest["eval_reward"]
    if _held_out_gap(earlier, newest) < _ERRORS or not _is_cliff(now, was, earlier["eval_reward_std"]):
        return None
    summary = f"Since step {earlier['step']}, the held-out reward has fallen from {was:.3g} to {now:.3g}."
    return Collapse("reward", summary, _TOO_FAST, earlier["step"])


def _is_cliff(reward: float, level: float, spread: float) -> bool:
    return reward < level - max(abs(level) / 2, spread / 4)


def _overfitting(evaluated: Sequence[Metrics], lines: Sequence[Metrics], prompts: int) -> Collapse | None:
    if len(evaluated) < 3:
        return None
    best = max(evaluated[:-2], key=lambda line: line["eval_reward"])
    if not all(_held_out_gap(best, line) > 2 for line in evaluated[-2:]):
        return None
    then = [line for line in lines if abs(line["step"] - best["step"]) <= _BASELINE // 2]
    now = [line for line in lines[-_BASELINE:] if line["step"] > best["step"] + _BASELINE // 2]
    if not (then and now) or _reward_gap(now, then, prompts) < 2:
        return None
    summary = (
        f"Since step {best['step']}, the training reward has risen from {_mean(then, 'reward'):.3g} to "
        f"{_mean(now, 'reward'):.3g}, while the held-out reward has fallen from {best['eval_reward']:.3g} to "
        f"{evaluated[-1]['eval_reward']:.3g}."
    )
    advice = "The model is overfitting its prompts, or exploiting the reward. Read its replies in `headway report`."
    return Collapse("held-out", summary, advice, best["step"])


def _sign(
    before: Sequence[Metrics], after: Sequence[Metrics], prompts: int, supervised: bool, adaptive: bool
) -> tuple[str, str] | None:
    def moved(name: str, is_past: Callable[[float, float], bool]) -> str | None:
        """Say how a metric moved, if every later step is past its earlier level and the last earlier one is not."""
        earlier, later = _values(before, name), _values(after, name)
        if not earlier or len(later) < len(after):
            return None
        level = median(earlier)
        if is_past(earlier[-1], level) or not all(is_past(value, level) for value in later):
            return None
        return f"from {level:.3g} to {fmean(later):.3g}"

    if supervised:
        return ("loss", f"the loss has risen {how}") if (how := moved("loss", _far_above)) else None
    gain = _reward_gap(after, before, prompts)
    if gain < -_ERRORS and not adaptive:
        spread = _mean(before, "reward_std")
        if how := moved("reward", lambda value, level: _is_cliff(value, level, spread)):
            return "reward", f"the reward has fallen {how}"
    if _values(before, "reward") and _mean(after, "reward") > _mean(before, "reward") + _mean(before, "reward_std"):
        return None  # whatever else has changed, the model is doing what it is paid for
    if how := moved("sampled_entropy", _far_above):
        return "entropy", f"the entropy of the replies has risen {how} nats a token"
    if how := moved("sampled_entropy", lambda value, level: level > 0.5 and value < level / 10):
        return "entropy", f"the entropy of the replies has fallen {how} nats a token, with no gain in reward"
    for name, whose in (("kl", "starting model"), ("teacher_kl", "teacher")):
        if how := moved(name, lambda value, level: value > 2 * level + 2):
            return "kl", f"the KL to the {whose} has risen {how} nats a token"
    return None


def _far_above(value: float, level: float) -> bool:
    return value > 1.5 * level + 1


def _reward_gap(ours: Sequence[Metrics], theirs: Sequence[Metrics], prompts: int) -> float:
    """Return by how many standard errors one stretch's mean reward is above another's, or 0 if either has none.

    A prompt counts as one draw, since the replies to it tend to score alike.
    """
    if not (_values(ours, "reward") and _values(theirs, "reward")):
        return 0.0
    both = [*ours, *theirs]
    pooled = fmean(value**2 for value in _values(both, "reward_std")) + pvariance(_values(both, "reward"))
    variance = pooled * (1 / len(ours) + 1 / len(theirs)) / prompts
    return _in_errors(_mean(ours, "reward") - _mean(theirs, "reward"), variance)


def _held_out_gap(ours: Metrics, theirs: Metrics) -> float:
    def prompts(line: Metrics) -> int:
        counts = [x for name, x in line.items() if name.startswith("eval/") and name.split("/")[2:] == ["prompts"]]
        return int(sum(counts) or line["eval_episodes"])

    variance = sum(line["eval_reward_std"] ** 2 / prompts(line) for line in (ours, theirs))
    return _in_errors(ours["eval_reward"] - theirs["eval_reward"], variance)


def _in_errors(difference: float, variance: float) -> float:
    return difference / max(math.sqrt(variance), 1e-12)


def _values(lines: Sequence[Metrics], name: str) -> list[float]:
    return [line[name] for line in lines if line.get(name) is not None]


def _mean(lines: Sequence[Metrics], name: str) -> float:
    return fmean(_values(lines, name) or [math.nan])
