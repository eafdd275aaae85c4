"""The built-in sampler, which runs on the learner's own weights."""

from __future__ import annotations

import contextlib
import time

import torch

from headway.core.protocol import Advance, Sample
from headway.core.types import Reply
from headway.inference.builtin.drawing import Decode, Draft, Drawer
from headway.inference.builtin.merged import merged_weights
from headway.inference.builtin.plain import PlainSampler
from headway.inference.builtin.shared import SharedSampler
from headway.models.policy import PolicyModel

_SLICE_SECONDS = 0.1  # how long a turn that has just arrived may have to wait to join


def sample(network: PolicyModel, request: Sample, decode: Decode) -> list[list[Reply]]:
    """Return each query's replies."""
    sampling, rows = request.sampling, request.limits.sampling_rows
    groups = [
        [Draft(query.prompt_ids, seed, sampling.max_new_tokens, sampling.stop) for seed in query.seeds]
        for query in request.queries
    ]
    unfinished = [draft for group in groups for draft in group]
    slots = 2 * -(-rows // max(map(len, groups)))  # a straggler keeps its prompt's slot
    with contextlib.closing(Session(network, request, decode, slots)) as session, torch.no_grad():
        session.sampler.add(unfinished)
        while unfinished:
            session.sampler.step()
            while unfinished and unfinished[-1].finish:
                unfinished.pop()
    return [[draft.reply() for draft in group] for group in groups]


class Session:
    """Sampling under one version of the weights. It must be closed before they change, so no cache can be stale."""

    @torch.no_grad()
    def __init__(self, network: PolicyModel, request: Sample | Advance, decode: Decode, slots: int) -> None:
        limits, drawer = request.limits, Drawer(request, decode)
        self._drafts: dict[int, Draft] = {}
        self._cleanup = contextlib.ExitStack()
        if limits.merge:
            self._cleanup.enter_context(merged_weights(network, min(limits.sampling_rows, 32)))
        self.sampler = (
            SharedSampler(network, drawer, limits, slots)
            if network.shared
            else PlainSampler(network, drawer, limits.sampling_rows)
        )

    def close(self) -> None:
        self._cleanup.close()

    @torch.no_grad()
    def advance(self, request: Advance) -> dict[int, Reply]:
        for episode in request.ended:
            self.sampler.forget(episode)
        new = {
            number: Draft(
                turn.prompt_ids, turn.seed, turn.max_new_tokens, turn.stop, turn.episode, turn.earlier.tolist()
            )
            for number, turn in request.turns.items()
        }
        self._drafts |= new
        self.sampler.add(list(new.values()))
        deadline, finished = time.monotonic() + _SLICE_SECONDS, list[int]()
        while self._drafts and not finished and time.monotonic() < deadline:
            self.sampler.step()
            finished = [number for number, draft in self._drafts.items() if draft.finish]
        return {number: self._drafts.pop(number).reply() for number in finished}
