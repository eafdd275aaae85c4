"""The built-in sampler, as the controller drives it. Its engine is in `headway.inference.builtin`."""

from __future__ import annotations

import asyncio
import functools
from dataclasses import replace
from typing import TypeVar

from headway.config.tables import Sampling
from headway.controller.inputs import Inputs
from headway.controller.samplers.backend import PlayEpisodes
from headway.controller.samplers.turns import TurnQueue
from headway.learner.client.client import LearnerClient
from headway.protocol import GatherWeights, GenerationRequest, Sample
from headway.runtime.waiting import together
from headway.types import Completion

T = TypeVar("T")


class BuiltinSampler:
    """An InferenceBackend in which every learner samples its share, from the weights that it holds."""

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

    async def generate(
        self, requests: list[GenerationRequest], what: str, *, greedy: bool, sampling: Sampling | None = None
    ) -> list[Completion]:
        """Give each learner an equal run of the requests, so that a group is split only where it must be."""
        learner = self._learner
        dealt: dict[int, list[GenerationRequest]] = {}
        for place, request in enumerate(requests):
            rank = place * learner.count // len(requests)
            dealt.setdefault(rank, []).append(request)
        settings = sampling or self._config.sampling
        sample = functools.partial(Sample, sampling=settings, eos_ids=self._eos_ids, greedy=greedy)

        def asked() -> dict[int, Sample]:
            # No update follows an evaluation, so there is no use in keeping its prompts' activations.
            limits = replace(learner.limits, kept_tokens=0) if sampling else learner.limits
            return {rank: sample(generations=own, limits=limits) for rank, own in dealt.items()}

        by_rank = await learner.ask_each(asked, what)
        return [completion for rank in dealt for completion in by_rank[rank]]

    async def episodes(self, play: PlayEpisodes[T], what: str, *, greedy: bool, sampling: Sampling | None = None) -> T:
        """Sample turns as `play` asks for them, and return its result.

        An episode stays with one learner, which has its keys and values. If a learner is lost, all are cancelled.
        """
        learner = self._learner
        config = self._config
        settings = sampling or config.sampling
        queues = [TurnQueue(learner, rank, settings, self._eos_ids, greedy=greedy) for rank in range(learner.count)]
        # This many consecutive episodes go to one learner, and then as many to the next.
        run_length = max(1, min(config.group_size, config.episodes.concurrency // learner.count))

        def queue_of(episode: int) -> TurnQueue:
            return queues[episode // run_length % len(queues)]

        async def take(turn: GenerationRequest) -> Completion:
            assert turn.episode is not None
            return await queue_of(turn.episode).take(turn)

        playing = asyncio.ensure_future(play(take, lambda episode: queue_of(episode).end(episode)))
        try:
            await together(turns.serve(playing, what) for turns in queues)
            return playing.result()
        finally:
            playing.cancel()
