"""The built-in sampler's entry points: `sample` for a whole request, and `Session.advance` for multi-turn episodes."""

from __future__ import annotations

import contextlib
import time

import torch

from headway.inference.builtin import weights
from headway.inference.builtin.engine import Engine
from headway.inference.builtin.plain import PlainSampler
from headway.inference.builtin.sequence import Sequence
from headway.inference.builtin.token_sampler import Decode, TokenSampler
from headway.models import devices
from headway.models.policy import PolicyModel
from headway.protocol import Sample, SampleTurns
from headway.types import Completion

_SLICE_SECONDS = 0.1  # how long a turn that has just arrived may have to wait to join, if a burst is no longer


@torch.no_grad()
def sample(policy: PolicyModel, request: Sample, decode: Decode, *, poison_cache: bool = False) -> list[Completion]:
    """Return the completions, in the order in which they were asked for."""
    sequences = [Sequence.start(generation) for generation in request.generations]
    unfinished = list(sequences)
    with contextlib.closing(Session(policy, request, decode, poison_cache=poison_cache)) as session:
        session.engine.add(unfinished)
        while unfinished:
            session.engine.step()
            while unfinished and unfinished[-1].finish:
                unfinished.pop()
    return [sequence.completion() for sequence in sequences]


class Session:
    """Sampling under one version of the weights. Closing it frees the cache, the graphs and the merged weights."""

    engine: Engine | PlainSampler

    @torch.no_grad()
    def __init__(
        self, policy: PolicyModel, request: Sample | SampleTurns, decode: Decode, *, poison_cache: bool = False
    ) -> None:
        devices.release_memory()  # learning leaves many small blocks, and the cache needs large ones
        limits = request.limits
        self._sequences: dict[int, Sequence] = {}  # the turns under way, by number
        with contextlib.ExitStack() as undo:
            if limits.merge and policy.fast.merged_weights:
                weights.merge(policy, min(limits.sampling_rows, 32), undo)
            else:
                weights.narrow_adapters(policy, undo)
            sampler = TokenSampler(request, decode, policy.device, policy.config.vocab_size)
            if policy.fast.paged_cache:
                self.engine = Engine(policy, sampler, limits, poison_cache=poison_cache)
            else:
                self.engine = PlainSampler(policy, sampler, limits)
            self._undo = undo.pop_all()

    def close(self) -> None:
        del self.engine
        self._undo.close()
        devices.release_memory()

    @torch.no_grad()
    def advance(self, request: SampleTurns) -> dict[int, Completion]:
        """Take in the new turns, sample for a moment, and return those that have finished."""
        for episode in request.ended:
            self.engine.forget(episode)
        new = {number: Sequence.start(turn) for number, turn in request.turns.items()}
        self._sequences |= new
        self.engine.add(list(new.values()))
        deadline = time.monotonic() + _SLICE_SECONDS
        finished: list[int] = []
        while self._sequences and not finished and time.monotonic() < deadline:
            self.engine.step()
            finished = [number for number, sequence in self._sequences.items() if sequence.finish]
        return {number: self._sequences.pop(number).completion() for number in finished}
