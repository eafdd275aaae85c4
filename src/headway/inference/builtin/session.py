"""The built-in sampler's entry points: `Session.advance` gives completions as they end, and `sample` all at once."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict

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
        """Take in the new turns, sample for a moment, and return those that have finished.

        No turn can be waiting to join a whole batch. So that goes on until a group is complete, which is worth scoring.
        """
        for episode in request.ended:
            self.engine.forget(episode)
        new = {number: Sequence.start(turn) for number, turn in request.turns.items()}
        self._sequences |= new
        self.engine.add(list(new.values()))
        if request.batch_size:
            self._sample_a_group()
        else:
            self._sample_a_turn()
        finished = [number for number, sequence in self._sequences.items() if sequence.finish]
        return {number: self._sequences.pop(number).completion() for number in finished}

    def unfinished(self) -> dict[int, Completion]:
        """Return what the turns under way have so far."""
        return {number: sequence.completion() for number, sequence in self._sequences.items() if sequence.ids}

    def _sample_a_turn(self) -> None:
        deadline = time.monotonic() + _SLICE_SECONDS
        sequences = self._sequences.values()
        while sequences and not any(sequence.finish for sequence in sequences) and time.monotonic() < deadline:
            self.engine.step()

    def _sample_a_group(self) -> None:
        earliest = time.monotonic() + _SLICE_SECONDS  # since the device is idle while the controller answers
        groups = defaultdict[bytes, list[Sequence]](list)
        for sequence in self._sequences.values():
            groups[sequence.prompt_key].append(sequence)
        while True:
            complete = [all(sequence.finish for sequence in group) for group in groups.values()]
            if all(complete) or (any(complete) and time.monotonic() >= earliest):
                return
            self.engine.step()
