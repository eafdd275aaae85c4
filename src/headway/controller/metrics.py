"""The figures in a step's line of metrics. docs/metrics.md says what each means."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

import numpy as np

from headway.agents.worker_calls import is_observed_error
from headway.algorithms.statistics import explained_variance
from headway.events import Metrics
from headway.protocol import UpdateResult
from headway.types import Group, Logged, TrainingSample


def of_groups(groups: Sequence[Group]) -> Metrics:
    """Return what the episodes scored, and how long they were."""
    scores = [score for group in groups for score in group.scores]
    completions = [completion for group in groups for completion in group.completions]
    rewards = [score.total for score in scores if score.total is not None]
    lengths = [int(completion.sampled.sum()) for completion in completions]
    metrics: Metrics = {
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "episodes": len(scores),
        "failed_episodes": sum(group.failed for group in groups),
        "completion_tokens": sum(lengths),
        "length_mean": fmean(lengths),
        "length_max": max(lengths),
        "cut_off": fmean(completion.finish == "length" for completion in completions),
    }
    if len(scores) > len(groups):
        metrics["tied"] = fmean(group.tied for group in groups)
    if any(completion.messages is not None for completion in completions):
        messages = [message for completion in completions for message in completion.messages or []]
        tool_results = [str(message["content"]) for message in messages if message["role"] == "tool"]
        metrics["turns_mean"] = fmean(len(completion.turns) for completion in completions)
        metrics["tool_calls"] = len(tool_results)
        metrics["tool_errors"] = sum(map(is_observed_error, tool_results))
    for name in dict.fromkeys(name for score in scores for name in score.parts):
        values = [score.parts.get(name) for score in scores]
        parts = [value for value in values if value is not None]
        metrics[f"rewards/{name}"] = fmean(parts) if parts else None
    return metrics


def of_logged(all_logged: Iterable[Logged]) -> dict[str, float]:
    """Return the mean of each value that the rewards logged, and the sum of each count."""
    values = defaultdict[str, list[float]](list)
    for logged in all_logged:
        for name, own in logged.items():
            values[name] += own
    return {name: fmean(own) if name.startswith("logged/") else sum(own) for name, own in values.items()}


def of_sampling(groups: Sequence[Group]) -> Metrics:
    """Return an estimate of the policy's entropy. Unlike the learner's, it is there even if every group ties."""
    logprobs = [completion.logprobs[completion.sampled] for group in groups for completion in group.completions]
    tokens = sum(map(len, logprobs))
    return {"sampled_entropy": -sum(float(own.sum(dtype=float)) for own in logprobs) / tokens} if tokens else {}


def of_updates(updates: Sequence[UpdateResult]) -> Metrics:
    """Return the means over the updates that were applied. The loss is None if none was finite."""
    applied = [update for update in updates if update.applied]
    metrics: Metrics = {"updates": len(applied), "skipped_updates": len(updates) - len(applied)}
    if applied:
        metrics["loss"] = fmean(update.loss for update in applied)
        metrics["grad_norm"] = fmean(update.grad_norm for update in applied)
        sums = Counter[str]()
        for update in applied:
            sums.update(update.sums)
        tokens = sum(update.tokens for update in applied)
        metrics |= {name: total / tokens for name, total in sums.items()}
    elif updates:
        metrics |= {"loss": None, "grad_norm": None}
    return metrics


def of_reference(samples: Sequence[TrainingSample], kl_coef: float) -> Metrics:
    """Return how far the policy that sampled was from the reference, if there is one."""
    log_ratios = []
    for sample in samples:
        policy = sample.sampler_logprobs if sample.old_logprobs is None else sample.old_logprobs
        if policy is not None and sample.ref_logprobs is not None:
            log_ratios.append(policy - sample.ref_logprobs)
    if not log_ratios:
        return {}
    per_token = np.concatenate(log_ratios)
    total = float(per_token.sum(dtype=float))
    if not np.isfinite(total):
        return {}
    return {"kl": total / len(per_token), "kl_per_reply": total / len(log_ratios), "kl_coef": kl_coef}


def of_critic(samples: Sequence[TrainingSample]) -> Metrics:
    """Return how well the critic predicted the returns, if there is one."""
    values = [sample.old_values for sample in samples if sample.old_values is not None]
    targets = [sample.value_targets for sample in samples if sample.value_targets is not None]
    if not values:
        return {}
    return {"explained_variance": explained_variance(np.concatenate(values), np.concatenate(targets))}
