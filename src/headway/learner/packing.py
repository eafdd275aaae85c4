"""Cut an update into micro-batches. The controller does this, so it needs no torch."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

import numpy as np

from headway.protocol import MicroBatch, ModelOutputs, TrainingSample
from headway.types import Floats, segment_spans


def sequences(sample: TrainingSample, spare_groups: Iterator[int]) -> list[TrainingSample]:
    """Return an episode as the sequences that the model reads. One that stands alone gets a group of its own."""
    pieces, done = [], 0
    for at, after_prompt in segment_spans(sample.parts, len(sample.ids)):
        places = np.flatnonzero(sample.loss_mask[at]) + at.start
        if len(places):
            start, tokens = at.start if after_prompt else places[0], slice(done, done := done + len(places))
            estimates = {x.name: _cut(getattr(sample.estimates, x.name), tokens) for x in fields(ModelOutputs)}
            piece = replace(
                sample,
                parts=(),
                ids=sample.ids[start : places[-1] + 1],
                loss_mask=sample.loss_mask[start : places[-1] + 1],
                sampler_logprobs=sample.sampler_logprobs[tokens],
                estimates=ModelOutputs(**estimates),
                advantages=_cut(sample.advantages, tokens),
                value_targets=_cut(sample.value_targets, tokens),
            )
            if not after_prompt:
                piece = replace(piece, group=next(spare_groups), prompt_ids=sample.ids[at.start : start])
            pieces.append(piece)
    return pieces


def joined(pieces: Sequence[ModelOutputs]) -> ModelOutputs:
    """Return an episode's estimates, from those of its sequences."""
    columns = {x.name: [getattr(piece, x.name) for piece in pieces] for x in fields(ModelOutputs)}
    return ModelOutputs(**{name: np.concatenate(c) for name, c in columns.items() if c and c[0] is not None})


def _cut(values: Floats | None, tokens: slice) -> Floats | None:
    return None if values is None else values[tokens]


def size(batch: MicroBatch, *, shared: bool) -> int:
    """Return the tokens that a pass over the batch computes."""
    if not shared:
        return len(batch) * max(len(sample.prompt_ids) + len(sample.ids) for sample in batch)
    prompts = {sample.group: len(sample.prompt_ids) for sample in batch}
    return sum(prompts.values()) + sum(len(sample.ids) for sample in batch)


def deal(
    samples: Sequence[TrainingSample], limit: int, hands: int, *, shared: bool, level: bool
) -> list[list[MicroBatch]]:
    """Return each learner's batches, balanced by tokens. With `level`, empty ones make them all equally many."""
    if hands == 1:
        return [pack(samples, limit, shared=shared)]
    share = -(-sum(size(batch, shared=shared) for batch in pack(samples, limit, shared=shared)) // hands)
    groups: dict[int, MicroBatch] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    # A group stays together unless it is more than a learner's share, and most of that is not its prompt.
    lots = [
        lot for group in groups.values() for lot in pack(group, max(share, 2 * len(group[0].prompt_ids)), shared=shared)
    ]
    loads, dealt = [(0, hand) for hand in range(hands)], [list[TrainingSample]() for _ in range(hands)]
    for tokens, lot in sorted(((size(lot, shared=shared), lot) for lot in lots), key=lambda entry: -entry[0]):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + tokens, hand))
        dealt[hand] += lot
    batches = [pack(own, limit, shared=shared) for own in dealt]
    most = max(map(len, batches)) * level
    return [own + [[] for _ in range(most - len(own))] for own in batches]


def pack(samples: Sequence[TrainingSample], limit: int, *, shared: bool) -> list[MicroBatch]:
    """Return batches of at most `limit` tokens, in order. A reply that is too long by itself goes alone.

    A group that does not fit in what is left starts a new batch, unless its prompt is short enough to repeat.
    """
    groups: dict[int, MicroBatch] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    batches: list[MicroBatch] = []
    for group in groups.values():
        costly_prompt = shared and len(group[0].prompt_ids) > limit / 8
        if not batches or (costly_prompt and size(batches[-1] + group, shared=shared) > limit):
            batches.append([])
        for sample in group:
            if batches[-1] and size([*batches[-1], sample], shared=shared) > limit:
                batches.append([])
            batches[-1].append(sample)
    return batches
