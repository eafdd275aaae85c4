"""The built-in sampler, as the controller drives it. Its engine is in `headway.inference.builtin`."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from headway.config.tables import Sampling
from headway.controller.inputs import Inputs
from headway.controller.samplers.backend import RequestQueue
from headway.controller.samplers.turns import TurnQueue
from headway.learner.client.client import LearnerClient
from headway.protocol import GatherWeights, GenerationRequest
from headway.runtime.waiting import together
from headway.types import Completion


class BuiltinSampler:
    """An InferenceBackend in which every learner samples its share, from the weights that it holds."""

    in_learners = True

    def __init__(self, learner: LearnerClient, inputs: Inputs) -> None:
        self._learner = learner
        self._config = inputs.config
        self._eos_ids = inputs.renderer.eos_ids
        self._version = 0

    async def publish(self, version: int) -> None:
        self._version = version

    async def begin(self) -> int:
        if self._learner.sharded:
            await self._learner.ask(GatherWeights, "the whole weights")
        return self._version

    async def rest(self) -> None:
        """Do nothing: the learners drop the sampler's memory at their next request."""

    def queue(self, *, greedy: bool = False, sampling: Sampling | None = None, one_batch: bool = False) -> RequestQueue:
        learner, config = self._learner, self._config
        by_rank = [
            TurnQueue(
                learner,
                rank,
                sampling or config.sampling,
                self._eos_ids,
                greedy=greedy,
                version=lambda: self._version,
                one_batch=one_batch,
                learned_from=sampling is None,
            )
            for rank in range(learner.count)
        ]
        return _AllLearners(
            by_rank, run_length=max(1, min(config.group_size, config.episodes.concurrency // learner.count))
        )


class _AllLearners:
    """A RequestQueue that spreads its requests over the learners."""

    def __init__(self, by_rank: list[TurnQueue], run_length: int) -> None:
        """`run_length` consecutive episodes go to one learner, and then as many to the next."""
        self._by_rank = by_rank
        self._run_length = run_length

    @property
    def under_way(self) -> int:
        return sum(queue.under_way for queue in self._by_rank)

    def submit(self, requests: Sequence[GenerationRequest]) -> list[asyncio.Future[Completion]]:
        """Give each learner an equal run of the requests, so that a group is split only where it must be."""
        idlest_first = sorted(self._by_rank, key=lambda queue: queue.under_way)
        learners = len(idlest_first)
        return [
            idlest_first[place * learners // len(requests)].submit(request) for place, request in enumerate(requests)
        ]

    async def take(self, turn: GenerationRequest) -> Completion:
        assert turn.episode is not None
        return await self._queue_of(turn.episode).take(turn)

    def end(self, episode: int) -> None:
        self._queue_of(episode).end(episode)

    async def serve(self, until: asyncio.Future[Any], what: str) -> None:
        await together(queue.serve(until, what) for queue in self._by_rank)

    async def suspend(self) -> None:
        await together(queue.suspend() for queue in self._by_rank)

    def close(self) -> None:
        for queue in self._by_rank:
            queue.close()

    def _queue_of(self, episode: int) -> TurnQueue:
        """An episode stays with one learner, which has its keys and values."""
        return self._by_rank[episode // self._run_length % len(self._by_rank)]
