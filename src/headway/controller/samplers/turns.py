"""Keeps one learner's sampler fed with the turns of episodes that move independently."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

from headway.config.tables import Sampling
from headway.learner.client.client import LearnerClient
from headway.protocol import GenerationRequest, Limits, SampleTurns
from headway.runtime.waiting import follow, pause
from headway.types import Completion


class TurnQueue:
    """Collects the turns that episodes ask of one learner, sends them in batches, and gives each its completion."""

    def __init__(
        self, learner: LearnerClient, rank: int, sampling: Sampling, eos_ids: frozenset[int], *, greedy: bool
    ) -> None:
        self._rank = rank
        self._learner = learner
        self._sampling = sampling
        self._eos_ids = eos_ids
        self._greedy = greedy
        self._open: dict[int, tuple[GenerationRequest, asyncio.Future[Completion]]] = {}  # unfinished turns, by number
        self._numbers = itertools.count()
        self._last_sent = -1  # the number of the newest turn that the learner has been sent
        self._ended: list[int] = []  # episodes whose end the learner has not been told of
        self._limits: Limits | None = None  # under which the sampler has the open turns
        self._news: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, playing: asyncio.Future[Any], what: str) -> None:
        """Sample for the episodes until they are done."""
        rank = self._rank
        playing.add_done_callback(lambda _: self._wake())
        try:
            while not playing.done():
                if not self._open:
                    self._learner.raise_if_lost()
                    await pause(unless=self._news)
                    self._news = asyncio.get_running_loop().create_future()
                    continue
                by_rank = await self._learner.ask_each(lambda: {rank: self._request()}, what)
                for number, completion in by_rank[rank].items():
                    _, answer = self._open.pop(number)
                    if not answer.done():
                        answer.set_result(completion)
        finally:
            for _, answer in self._open.values():
                answer.cancel()

    async def take(self, turn: GenerationRequest) -> Completion:
        """Queue a turn, and return its completion once it has been sampled."""
        answer: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._open[next(self._numbers)] = turn, answer
        self._wake()
        # `serve` is timing the learner, and ends this wait if it is lost.
        return await follow(answer, what="a turn", whom="the sampler")

    def end(self, episode: int) -> None:
        """Note that an episode will have no more turns, so that the learner can free its cache."""
        self._ended.append(episode)

    def _wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

    def _request(self) -> SampleTurns:
        """Return the next request, with the turns that the learner does not have yet.

        After memory has run out the limits are new and the sampler has forgotten everything, so all are sent again.
        """
        anew = self._limits != self._learner.limits
        self._limits = self._learner.limits
        turns = {number: turn for number, (turn, _) in self._open.items() if anew or number > self._last_sent}
        self._last_sent = max(self._last_sent, *self._open)
        ended = self._ended
        self._ended = []
        return SampleTurns(
            turns=turns,
            ended=ended,
            anew=anew,
            longest=max(turn.max_length for turn, _ in self._open.values()),
            sampling=self._sampling,
            eos_ids=self._eos_ids,
            limits=self._limits,
            greedy=self._greedy,
        )
