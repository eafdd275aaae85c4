"""Cut an update into micro-batches. The controller does this, so it needs no torch."""

from __future__ import annotations

from collections.abc import Sequence

from headway.core.protocol import Batch, Item


def size(batch: Batch, *, shared: bool) -> int:
    """Return the tokens that a pass over the batch computes."""
    if not shared:
        return len(batch) * max(len(item.prompt_ids) + len(item.ids) for item in batch)
    prompts = {item.group: len(item.prompt_ids) for item in batch}
    return sum(prompts.values()) + sum(len(item.ids) for item in batch)


def pack(items: Sequence[Item], limit: int, *, shared: bool) -> list[Batch]:
    """Return batches of at most `limit` tokens, in order. A reply that is too long by itself goes alone.

    A group that does not fit in what is left starts a new batch, unless its prompt is short enough to repeat.
    """
    groups: dict[int, Batch] = {}
    for item in items:
        groups.setdefault(item.group, []).append(item)
    batches: list[Batch] = []
    for group in groups.values():
        costly_prompt = shared and len(group[0].prompt_ids) > limit / 8
        if not batches or (costly_prompt and size(batches[-1] + group, shared=shared) > limit):
            batches.append([])
        for item in group:
            if batches[-1] and size([*batches[-1], item], shared=shared) > limit:
                batches.append([])
            batches[-1].append(item)
    return batches
