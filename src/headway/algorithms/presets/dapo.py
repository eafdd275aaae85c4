"""DAPO (Yu et al., 2025): GRPO with dynamic sampling, and with a mask and a penalty for overlong completions.

Its other two ideas, the higher upper clip and the mean over tokens, are already the defaults of `grpo`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from headway.algorithms.preset import Preset
from headway.types import Completion, Group

if TYPE_CHECKING:
    from headway.config.algorithm import Algorithm


def drops_tied_group(group: Group, settings: Algorithm) -> bool:
    """Dynamic sampling: a group whose rewards are all equal has no advantage, so another prompt takes its place."""
    return settings.resample > 0 and group.tied


def masks_cut_off_completion(completion: Completion, settings: Algorithm) -> bool:
    """Overlong filtering: a completion that was cut off may have been on its way to a good answer."""
    return settings.overlong_filter and completion.finish == "length"


def overlong_penalty(completion: Completion, settings: Algorithm, max_new_tokens: int) -> float | None:
    """Return 0 until the longest turn enters the buffer before the limit, and from there a linearly growing penalty."""
    if not settings.overlong_penalty:
        return None
    buffer = settings.overlong_buffer or max(1, max_new_tokens // 5)
    length = max(completion.turns, default=0)
    tokens_to_spare = max_new_tokens - buffer - length
    return settings.overlong_penalty * max(-1.0, min(0.0, tokens_to_spare / buffer))


PRESET = Preset(
    name="dapo",
    settings={"scale": "group", "resample": 3, "overlong_filter": True, "overlong_penalty": 1.0},
    drops_group=drops_tied_group,
    masks_completion=masks_cut_off_completion,
    reward_terms={"overlong": overlong_penalty},
)
