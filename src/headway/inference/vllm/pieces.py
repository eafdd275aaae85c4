"""Join the pieces of a reply that was stopped for a change of weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from headway.types import Completion, with_version


def continued(
    begun: Completion, piece: Completion, stops: Sequence[str], decode: Callable[[list[int]], str]
) -> Completion:
    """Return a reply with its next piece. It ends at a stop string that lies across the two, which vLLM cannot see."""
    ids = np.concatenate([begun.ids, piece.ids])
    seam, end, finish = len(begun.ids), len(ids), piece.finish
    reach = max((len(stop.encode()) for stop in stops), default=0)  # the most tokens that one can take
    for candidate in range(seam + 1, min(seam + reach, end) + 1):
        text = decode(ids[max(0, seam - reach) : candidate].tolist())
        if any(stop in text for stop in stops):
            end, finish = candidate, "stop"
            break
    return Completion(
        ids=ids[:end],
        sampled=np.ones(end, np.bool_),
        logprobs=np.concatenate([begun.logprobs, piece.logprobs])[:end],
        finish=finish,
        versions=with_version(begun.versions, seam, piece.versions[0].version),
    )
