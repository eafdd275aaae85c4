"""Compare two evaluations of the same prompts, pair by pair."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from headway.utils import estimators

Result = Mapping[str, Any]  # what `headway.evaluate` returns
_ROUNDING = 1e-9


class _Pair(NamedTuple):
    """The mean reward of one prompt on each side."""

    eval_set: str
    ours: float
    theirs: float

    @property
    def difference(self) -> float:
        difference = self.ours - self.theirs
        return difference if abs(difference) > _ROUNDING else 0.0


def compare(ours: Result, theirs: Result, our_name: str, their_name: str) -> dict[str, Any]:
    """Return the difference in reward, over all prompts and in each set, and whether it is more than noise.

    A prompt that has no reward on either side, because it failed or was too long there, is left out of both.
    """
    our_rewards, their_rewards = _rewards_of(ours), _rewards_of(theirs)
    pairs = [
        _Pair(prompt[0], fmean(rewards), fmean(their_rewards[prompt]))
        for prompt, rewards in our_rewards.items()
        if rewards and their_rewards.get(prompt)
    ]
    every = [reward for side in (our_rewards, their_rewards) for rewards in side.values() for reward in rewards]
    unit_range = all(0 <= reward <= 1 + _ROUNDING for reward in every)
    overall = _figures(pairs, unit_range)
    return {
        "name": our_name,
        "against": their_name,
        "overall": overall,
        "sets": {name: _figures([p for p in pairs if p.eval_set == name], unit_range) for name in ours["sets"]},
        "unpaired": len(our_rewards.keys() | their_rewards.keys()) - len(pairs),
        "summary": _in_words(overall, our_name, their_name),
    }


def _rewards_of(result: Result) -> dict[tuple[str, int], list[float]]:
    """Return each prompt's rewards, by its set and its row."""
    return {
        (entry["set"], entry["row"]): [sample["reward"] for sample in entry["samples"] if sample["reward"] is not None]
        for entry in result["replies"]
    }


def _figures(pairs: Sequence[_Pair], unit_range: bool) -> dict[str, Any]:
    differences = [pair.difference for pair in pairs]
    interval = estimators.difference_interval(differences, unit_range=unit_range)
    verdict = "noise" if pairs else None
    if interval and interval.low > 0:
        verdict = "better"
    elif interval and interval.high < 0:
        verdict = "worse"
    return {
        "prompts": len(pairs),
        "reward": fmean(pair.ours for pair in pairs) if pairs else None,
        "against_reward": fmean(pair.theirs for pair in pairs) if pairs else None,
        "difference": fmean(differences) if pairs else None,
        "difference_low": interval.low if interval else None,
        "difference_high": interval.high if interval else None,
        "won": sum(difference > 0 for difference in differences),
        "lost": sum(difference < 0 for difference in differences),
        "tied": differences.count(0),
        "verdict": verdict,
    }


def _in_words(figures: Mapping[str, Any], ours: str, theirs: str) -> str:
    if not figures["prompts"]:
        return f"No prompt has a reward from both {ours} and {theirs}, so they cannot be compared."
    if figures["tied"] == figures["prompts"]:
        return f"There is no difference: {ours} and {theirs} have the same reward on every prompt."
    direction = "higher" if figures["difference"] >= 0 else "lower"
    finding = f"{ours} scores {abs(figures['difference']):.3g} {direction} than {theirs}"
    if figures["difference_low"] is None:
        return f"One prompt cannot tell a difference from noise: {finding}."
    interval = f"95% interval {figures['difference_low']:+.3g} to {figures['difference_high']:+.3g}"
    if figures["verdict"] == "noise":
        return f"The difference could be noise: {finding} ({interval}). More prompts or samples would narrow that."
    return f"The difference is more than noise: {finding} ({interval})."
