"""From rewards to advantages. Per-token arrays hold trained tokens only, so tool output never enters a recursion."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headway.types import Floats

GROUP_EPSILON = 1e-4


def centre(rewards: Floats, *, leave_one_out: bool = False) -> Floats:
    """Return each reward less the mean of its group, or of the rest of it. A tied group gives exactly 0."""
    if _tied(rewards):
        return np.zeros(len(rewards))
    centred: Floats = rewards - rewards.mean()
    return centred * (len(rewards) / (len(rewards) - 1)) if leave_one_out else centred


def deviation(rewards: Floats) -> float:
    """Return what GRPO divides by."""
    return (0.0 if _tied(rewards) else float(rewards.std(ddof=1))) + GROUP_EPSILON


def returns(rewards: Floats, gamma: float) -> Floats:
    """Return the discounted reward to go from each token."""
    out, running = rewards.tolist(), 0.0
    for index in reversed(range(len(out))):
        out[index] = running = out[index] + gamma * running
    return np.array(out, dtype=np.float64)


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> tuple[Floats, Floats]:
    """Return advantages and value targets. values[t] is read at the position that predicts token t."""
    values = values.astype(np.float64)
    advantages = returns(rewards + gamma * np.append(values[1:], 0.0)[: len(values)] - values, gamma * lam)
    return advantages, advantages + values


def whiten(episodes: Sequence[Floats]) -> list[Floats]:
    """Give the tokens of all the episodes together mean 0 and deviation 1."""
    tokens = np.concatenate([np.zeros(0), *episodes])
    if _tied(tokens):
        return [np.zeros(len(episode)) for episode in episodes]
    mean, scale = tokens.mean(), np.sqrt(tokens.var(ddof=1) + 1e-8)
    return [(episode - mean) / scale for episode in episodes]


def token_weights(lengths: Sequence[int], aggregation: str, max_new_tokens: int) -> list[float]:
    """Return the weight of a token of each episode of one update, such that the weighted sum is the loss.

    Worked out before any micro-batch, so that the gradient cannot depend on the split.
    """
    if aggregation == "sequence":
        return [1 / (len(lengths) * max(length, 1)) for length in lengths]
    denominator = sum(lengths) if aggregation == "token" else len(lengths) * max_new_tokens
    return [1 / max(denominator, 1)] * len(lengths)


def overlong_penalty(length: int, limit: int, buffer: int, factor: float) -> float:
    """Return DAPO's soft penalty: 0 up to limit − buffer, falling to −factor at the limit."""
    return factor * max(-1.0, min(0.0, (limit - buffer - length) / buffer))


def explained_variance(values: Floats, targets: Floats) -> float | None:
    return None if _tied(targets) else float(1 - np.var(targets - values) / np.var(targets))


def _tied(values: Floats) -> bool:
    return len(values) < 2 or bool((values == values[0]).all())
