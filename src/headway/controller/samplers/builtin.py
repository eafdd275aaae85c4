"""Where replies come from. This is the seam behind which vLLM sits."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from headway.agents.transcript import TurnSampler
from headway.controller.inputs import Inputs
from headway.controller.samplers.turns import TurnQueue
from headway.learner.client.client import LearnerClient
from headway.protocol import GatherWeights, GenerationRequest, Sample, TurnRequest
from headway.runtime.waiting import together
from headway.types import Completion

T = TypeVar("T")
Play = Callable[
    [TurnSampler, Callable[[int], None]], Coroutine[Any, Any, T]
]  # given how to take a turn and end an episode


class InferenceBackend(Protocol):
    async def publish(self, version: int) -> None:
        """The learners have finished this many steps. Make their weights the next to be sampled from."""

    async def begin(self) -> int:
        """Get ready to sample from the newest weights, and return their version."""

    async def completions(
        self, queries: list[GenerationRequest], what: str, *, greedy: bool
    ) -> list[list[Completion]]: ...

    async def episodes(self, play: Play[T], what: str, *, greedy: bool) -> T: ...

    async def rest(self) -> None:
        """Give the devices back to the learners."""


class BuiltinSampler:
    """Every learner samples its share, from the weights that it holds."""

    def __init__(self, learner: LearnerClient, inputs: Inputs) -> None:
        self._learner, self._config, self._eos_ids = learner, inputs.config, inputs.renderer.eos_ids
        self._version = 0

    async def publish(self, version: int) -> None:
        self._version = version

    async def begin(self) -> int:
        if self._learner.sharded:
            await self._learner.ask(GatherWeights, "the whole weights")
        return self._version

    async def rest(self) -> None:
        """The learners drop the sampler's memory at their next request."""

    async def completions(self, queries: list[GenerationRequest], what: str, *, greedy: bool) -> list[list[Completion]]:
        """Deal the replies out in equal runs, so that a group is split only where it must be."""
        learner, total, place = self._learner, sum(len(query.seeds) for query in queries), 0
        dealt: dict[int, dict[int, GenerationRequest]] = {}  # by rank, then by the query's number
        for number, query in enumerate(queries):
            for seed in query.seeds:
                own = dealt.setdefault(place * learner.count // total, {})
                own.setdefault(number, GenerationRequest(prompt_ids=query.prompt_ids, seeds=[])).seeds.append(seed)
                place += 1

        def request(own: dict[int, GenerationRequest]) -> Sample:
            sampling, limits = self._config.sampling, learner.limits
            return Sample(
                queries=list(own.values()), sampling=sampling, eos_ids=self._eos_ids, limits=limits, greedy=greedy
            )

        answers = await learner.ask_each(lambda: {rank: request(own) for rank, own in dealt.items()}, what)
        groups: list[list[Completion]] = [[] for _ in queries]
        for rank, own in dealt.items():
            for number, completions in zip(own, answers[rank], strict=True):
                groups[number] += completions
        return groups

    async def episodes(self, play: Play[T], what: str, *, greedy: bool) -> T:
        """An episode stays with one learner, which has its keys and values. If one is lost, all are cancelled."""
        learner, config = self._learner, self._config
        ranks = [TurnQueue(learner, rank, config, self._eos_ids, greedy=greedy) for rank in range(learner.count)]
        run = max(1, min(config.group_size, config.episodes.concurrency // learner.count))

        def home(episode: int) -> TurnQueue:
            return ranks[episode // run % len(ranks)]

        async def take(turn: TurnRequest) -> Completion:
            return await home(turn.episode).take(turn)

        playing = asyncio.ensure_future(play(take, lambda episode: home(episode).end(episode)))
        try:
            await together(turns.serve(playing, what) for turns in ranks)
            return playing.result()
        finally:
            playing.cancel()
