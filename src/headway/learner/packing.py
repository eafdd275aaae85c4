"""Cut an update into micro-batches. The controller does this, so it needs no torch."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headway.picture import between
from headway.protocol import ModelOutputs
from headway.types import MicroBatch, TrainingSample, segment_spans


def sequences(sample: TrainingSample, spare_groups: Iterator[int]) -> list[TrainingSample]:
    """Return an episode as the sequences that the model reads. One that stands alone gets a group of its own."""
    pieces = []
    done = 0  # trained tokens in the pieces so far
    for span, after_prompt in segment_spans(sample.segments, len(sample.ids)):
        trained = np.flatnonzero(sample.loss_mask[span]) + span.start
        if not len(trained):
            continue
        start = span.start if after_prompt else int(trained[0])
        end = int(trained[-1]) + 1
        per_token = {}
        for name in TrainingSample.PER_TOKEN:
            if (values := getattr(sample, name)) is not None:
                per_token[name] = values[done : done + len(trained)]
        done += len(trained)
        piece = replace(
            sample,
            segments=(),
            ids=sample.ids[start:end],
            loss_mask=sample.loss_mask[start:end],
            pictures=between(sample.pictures, start, end),
            **per_token,
        )
        if not after_prompt:
            piece = replace(
                piece,
                group=next(spare_groups),
                prompt_ids=sample.ids[span.start : start],
                prompt_pictures=between(sample.pictures, span.start, start),
            )
        pieces.append(piece)
    return pieces


def with_outputs(sample: TrainingSample, pieces: Sequence[ModelOutputs]) -> TrainingSample:
    """Return an episode with the log-probs and values that were computed for its sequences."""
    if not pieces:
        return sample
    joined: dict[str, Any] = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    return replace(sample, **joined)


def size(batch: MicroBatch, *, shared: bool) -> int:
    """Return the tokens that a pass over the batch computes.

    With `shared`, a group's prompt is computed once. Without it, every sequence is padded to the longest.
    """
    if not shared:
        return len(batch) * max(len(sample.prompt_ids) + len(sample.ids) for sample in batch)
    prompts = {sample.group: len(sample.prompt_ids) for sample in batch}
    return sum(prompts.values()) + sum(len(sample.ids) for sample in batch)


def deal(
    samples: Sequence[TrainingSample], limit: int, learners: int, *, shared: bool, level: bool
) -> list[list[MicroBatch]]:
    """Return each learner's batches, balanced by tokens. With `level`, empty ones make them all equally many."""
    if learners == 1:
        return [pack(samples, limit, shared=shared)]
    total_tokens = sum(size(batch, shared=shared) for batch in pack(samples, limit, shared=shared))
    share = (total_tokens + learners - 1) // learners  # rounded up

    # A group stays together unless it is more than a learner's share, and most of that is not its prompt.
    chunks: list[MicroBatch] = []
    for group in _by_group(samples):
        chunks += pack(group, max(share, 2 * len(group[0].prompt_ids)), shared=shared)

    # Largest first, each chunk goes to the learner that has the fewest tokens so far.
    chunks.sort(key=lambda chunk: -size(chunk, shared=shared))
    loads = [(0, rank) for rank in range(learners)]  # a heap of (tokens, rank)
    assigned: list[list[TrainingSample]] = [[] for _ in range(learners)]
    for chunk in chunks:
        tokens, rank = loads[0]
        heapq.heapreplace(loads, (tokens + size(chunk, shared=shared), rank))
        assigned[rank] += chunk

    batches = [pack(own, limit, shared=shared) for own in assigned]
    if level:
        most = max(map(len, batches))
        for own in batches:
            while len(own) < most:
                own.append([])
    return batches


def pack(samples: Sequence[TrainingSample], limit: int, *, shared: bool) -> list[MicroBatch]:
    """Return batches of at most `limit` tokens, in order. A sample that is too long by itself goes alone.

    A group that does not fit in what is left starts a new batch, unless its prompt is short enough to repeat.
    """
    batches: list[MicroBatch] = []
    for group in _by_group(samples):
        costly_prompt = shared and len(group[0].prompt_ids) > limit / 8
        if not batches or (costly_prompt and size(batches[-1] + group, shared=shared) > limit):
            batches.append([])
        for sample in group:
            if batches[-1] and size([*batches[-1], sample], shared=shared) > limit:
                batches.append([])
            batches[-1].append(sample)
    return batches


def _by_group(samples: Sequence[TrainingSample]) -> list[list[TrainingSample]]:
    groups: dict[int, list[TrainingSample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return list(groups.values())
