"""Cut an update into micro-batches. The controller does this, so it needs no torch."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

import numpy as np

from headway.protocol import Batch, Estimates, Item
from headway.types import Floats, stretches


def sequences(item: Item, spare_groups: Iterator[int]) -> list[Item]:
    """Return an episode as the sequences that the model reads. One that stands alone gets a group of its own."""
    pieces, done = [], 0
    for at, after_prompt in stretches(item.parts, len(item.ids)):
        places = np.flatnonzero(item.trained[at]) + at.start
        if len(places):
            start, tokens = at.start if after_prompt else places[0], slice(done, done := done + len(places))
            estimates = {x.name: _cut(getattr(item.estimates, x.name), tokens) for x in fields(Estimates)}
            piece = replace(
                item,
                parts=(),
                ids=item.ids[start : places[-1] + 1],
                trained=item.trained[start : places[-1] + 1],
                sampler_logprobs=item.sampler_logprobs[tokens],
                estimates=Estimates(**estimates),
                advantages=_cut(item.advantages, tokens),
                value_targets=_cut(item.value_targets, tokens),
            )
            if not after_prompt:
                piece = replace(piece, group=next(spare_groups), prompt_ids=item.ids[at.start : start])
            pieces.append(piece)
    return pieces


def joined(pieces: Sequence[Estimates]) -> Estimates:
    """Return an episode's estimates, from those of its sequences."""
    columns = {x.name: [getattr(piece, x.name) for piece in pieces] for x in fields(Estimates)}
    return Estimates(**{name: np.concatenate(c) for name, c in columns.items() if c and c[0] is not None})


def _cut(values: Floats | None, tokens: slice) -> Floats | None:
    return None if values is None else values[tokens]


def size(batch: Batch, *, shared: bool) -> int:
    """Return the tokens that a pass over the batch computes."""
    if not shared:
        return len(batch) * max(len(item.prompt_ids) + len(item.ids) for item in batch)
    prompts = {item.group: len(item.prompt_ids) for item in batch}
    return sum(prompts.values()) + sum(len(item.ids) for item in batch)


def deal(items: Sequence[Item], limit: int, hands: int, *, shared: bool, level: bool) -> list[list[Batch]]:
    """Return each learner's batches, balanced by tokens. With `level`, empty ones make them all equally many."""
    if hands == 1:
        return [pack(items, limit, shared=shared)]
    share = -(-sum(size(batch, shared=shared) for batch in pack(items, limit, shared=shared)) // hands)
    groups: dict[int, Batch] = {}
    for item in items:
        groups.setdefault(item.group, []).append(item)
    # A group stays together unless it is more than a learner's share, and most of that is not its prompt.
    lots = [
        lot for group in groups.values() for lot in pack(group, max(share, 2 * len(group[0].prompt_ids)), shared=shared)
    ]
    loads, dealt = [(0, hand) for hand in range(hands)], [list[Item]() for _ in range(hands)]
    for tokens, lot in sorted(((size(lot, shared=shared), lot) for lot in lots), key=lambda entry: -entry[0]):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + tokens, hand))
        dealt[hand] += lot
    batches = [pack(own, limit, shared=shared) for own in dealt]
    most = max(map(len, batches)) * level
    return [own + [[] for _ in range(most - len(own))] for own in batches]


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
