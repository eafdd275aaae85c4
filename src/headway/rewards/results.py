"""What each reward returned for a list of rollouts, and the scores that they add up to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from headway.algorithms import registry
from headway.config.config import Config
from headway.types import Completion, Failure, Floats, Group, Rollout, Score
from headway.workers.calls import LARGEST_REWARD, Scores, Value


@dataclass(slots=True)
class RewardResults:
    """One reward's results, by the rollout's index."""

    values: dict[int, Value] = field(default_factory=dict)
    extras: defaultdict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    metrics: list[tuple[str, float]] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)

    def take(self, members: list[int], scores: Scores) -> None:
        """Add what one call returned for the rollouts with these indices."""
        self.values |= zip(members, scores.values, strict=True)
        self.metrics += scores.metrics
        for column, values in scores.extras.items():
            for member, value in zip(members, values, strict=True):
                self.extras[member][column] = value


class WeightedResults(NamedTuple):
    """One reward's results, with its name and its weight in the sum."""

    name: str
    weight: float
    results: RewardResults


def scored_groups(
    sampled: Sequence[Sequence[Rollout]], rewards: Sequence[WeightedResults], config: Config, *, evaluating: bool
) -> list[Group]:
    """Return the groups with their scores. The rewards' indices count only the rollouts that had not failed already."""
    failed_score = config.recovery.failed_score
    to_score = (rollout for group in sampled for rollout in group if not rollout.failure)
    indices = {rollout: index for index, rollout in enumerate(to_score)}

    def score_of(rollout: Rollout) -> Score:
        if rollout.failure:
            return Score(total=failed_score, failure=rollout.failure.what, remote=rollout.failure.remote)
        score = weighted_sum(rewards, indices[rollout], rollout.completion, failed_score)
        return score if evaluating else _with_algorithms_terms(score, rollout.completion, config)

    return [
        Group(
            task=group[0].task,
            completions=[rollout.completion for rollout in group],
            texts=[rollout.text for rollout in group],
            scores=[score_of(rollout) for rollout in group],
            version=min(rollout.version for rollout in group),
        )
        for group in sampled
    ]


def _with_algorithms_terms(score: Score, completion: Completion, config: Config) -> Score:
    """Add what the algorithm itself rewards or penalises, unless the episode has no reward to add it to."""
    if score.failure or score.total is None:
        return score
    terms = registry.reward_terms(completion, config.algorithm, config.sampling.max_new_tokens)
    total = sum(terms.values(), score.total)
    return replace(score, total=total, parts={**score.parts, **terms})


def weighted_sum(
    rewards: Sequence[WeightedResults], index: int, completion: Completion, failed_score: float | None
) -> Score:
    """Return one rollout's score. If any reward failed, its total is `failed_score`, never the sum of the others."""
    parts: dict[str, float | None] = {}
    extras: dict[str, Any] = {}
    failures: dict[str, Failure] = {}
    per_token: Floats | None = None
    total = 0.0
    for name, weight, results in rewards:
        value = results.values[index]
        extras |= results.extras.get(index, {})
        if isinstance(value, Failure):
            failures[name] = value
            value = None
        elif isinstance(value, list):
            tokens = np.array(value)[completion.sampled]
            per_token = weight * tokens + (0.0 if per_token is None else per_token)
            value = float(tokens.sum())
        parts[name] = value
        total += weight * (value or 0.0)

    if failures:
        why = "; ".join(failure.describe(name) for name, failure in failures.items())
        remote = any(failure.remote for failure in failures.values())
        return Score(total=failed_score, parts=parts, failure=why, extras=extras, remote=remote)
    if not abs(total) < LARGEST_REWARD:
        return Score(total=failed_score, parts=parts, failure="the weighted sum overflowed", extras=extras)
    if all(part is None for part in parts.values()):
        return Score(total=None, parts=parts, extras=extras)
    return Score(total=total, parts=parts, per_token=per_token, extras=extras)
