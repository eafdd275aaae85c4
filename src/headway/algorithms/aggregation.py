"""How the losses of an update's tokens become one number."""

from __future__ import annotations

from collections.abc import Sequence


def token_weights(lengths: Sequence[int], aggregation: str, max_new_tokens: int) -> list[float]:
    """Return the weight of a token of each episode of one update, such that the weighted sum is the loss.

    The weights are fixed before the update is cut into micro-batches, so the gradient cannot depend on the cut.
    """
    if aggregation == "sequence":
        return [1 / (len(lengths) * max(length, 1)) for length in lengths]
    denominator = sum(lengths) if aggregation == "token" else len(lengths) * max_new_tokens
    return [1 / max(denominator, 1)] * len(lengths)
