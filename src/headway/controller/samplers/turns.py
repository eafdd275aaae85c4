"""Keeps one learner's sampler fed with the turns of episodes that move independently."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

from headway.config.config import Config
from headway.learner.client.client import LearnerClient
from headway.protocol import GenerationRequest, Limits, SampleTurns
from headway.runtime.waiting import follow, pause
from headway.types import Completion


class TurnQueue:
    def __init__(
        self, learner: LearnerClient, rank: int, config: Config, eos_ids: frozenset[int], *, greedy: bool
    ) -> None:
        self._rank = rank
        self._learner, self._config, self._eos_ids, self._greedy = learner, config, eos_ids, greedy
        self._open: dict[int, tuple[GenerationRequest, asyncio.Future[Completion]]] = {}
        self._numbers, self._sent, self._ended = itertools.count(), -1, list[int]()
        self._limits: Limits | None = None  # under which the sampler has the open turns
        self._news: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, playing: asyncio.Future[Any], what: str) -> None:
        """Sample for the episodes until they are done."""
        rank = self._rank
        playing.add_done_callback(lambda _: self._wake())
        try:
            while not playing.done():
                if not self._open:
                    self._learner.check()
                    await pause(unless=self._news)
                    self._news = asyncio.get_running_loop().create_future()
                    continue
                for number, completion in (await self._learner.ask_each(lambda: {rank: self._request()}, what))[
                    rank
                ].items():
                    if not (answer := self._open.pop(number)[1]).done():
                        answer.set_result(completion)
        finally:
            for _, answer in self._open.values():
                answer.cancel()

    async def take(self, turn: GenerationRequest) -> Completion:
        answer: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._open[next(self._numbers)] = turn, answer
        self._wake()
        # `serve` is timing the learner, and ends this wait if it is lost.
        return await follow(answer, what="a turn", whom="the sampler")

    def end(self, episode: int) -> None:
        self._ended.append(episode)

    def _wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

    def _request(self) -> SampleTurns:
        """After memory has run out the limits are new, and the sampler has forgotten everything."""
        anew, self._limits = self._limits != self._learner.limits, self._learner.limits
        turns = {number: turn for number, (turn, _) in self._open.items() if anew or number > self._sent}
        ended, self._ended, self._sent = self._ended, [], max(self._sent, *self._open)
        return SampleTurns(
            turns=turns,
            ended=ended,
            anew=anew,
            longest=max(turn.max_length for turn, _ in self._open.values()),
            sampling=self._config.sampling,
            eos_ids=self._eos_ids,
            limits=self._limits,
            greedy=self._greedy,
        )
