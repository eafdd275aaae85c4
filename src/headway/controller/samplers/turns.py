"""Keeps one learner's sampler fed with requests that come and end independently."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from headway.config.tables import Sampling
from headway.learner.client.client import LearnerClient
from headway.protocol import GenerationRequest, Limits, SampleTurns, SuspendSampling
from headway.runtime.waiting import TICK, follow, pause
from headway.types import Completion, with_version


@dataclass(slots=True)
class _OpenTurn:
    request: GenerationRequest
    answer: asyncio.Future[Completion]


class TurnQueue:
    """Collects the turns that are asked of one learner, sends them in batches, and gives each its completion.

    The methods are those of a `RequestQueue`.
    """

    def __init__(
        self,
        learner: LearnerClient,
        rank: int,
        sampling: Sampling,
        eos_ids: frozenset[int],
        *,
        greedy: bool,
        version: Callable[[], int] = lambda: 0,
        one_batch: bool = False,
        learned_from: bool = False,
    ) -> None:
        """version() gives that of the learner's weights. `learned_from` says that an update will follow."""
        self._rank = rank
        self._learner = learner
        self._sampling = sampling
        self._eos_ids = eos_ids
        self._greedy = greedy
        self._version = version
        self._one_batch = one_batch
        self._learned_from = learned_from
        self._open: dict[int, _OpenTurn] = {}  # by number
        self._numbers = itertools.count()
        self._last_sent = -1  # the number of the newest turn that the learner has been sent
        self._ended: list[int] = []  # episodes whose end the learner has not been told of
        self._limits: Limits | None = None  # under which the sampler has the open turns, if it has them
        self._news: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def under_way(self) -> int:
        return len(self._open)

    def submit(self, turn: GenerationRequest) -> asyncio.Future[Completion]:
        answer: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._open[next(self._numbers)] = _OpenTurn(turn, answer)
        self._wake()
        return answer

    async def take(self, turn: GenerationRequest) -> Completion:
        # `serve` is timing the learner, and whoever called it ends this wait if that is lost.
        return await follow(self.submit(turn), what="a turn", whom="the sampler")

    def end(self, episode: int) -> None:
        self._ended.append(episode)

    async def serve(self, until: asyncio.Future[Any], what: str) -> None:
        rank = self._rank
        until.add_done_callback(lambda _: self._wake())
        while not until.done():
            if not self._open:
                self._learner.raise_if_lost()
                await pause(TICK * self._learner.sparseness, unless=self._news)
                self._news = asyncio.get_running_loop().create_future()
                continue
            by_rank = await self._learner.ask_each(lambda: {rank: self._request()}, what)
            for number, completion in by_rank[rank].items():
                turn = self._open.pop(number)
                if not turn.answer.done():
                    turn.answer.set_result(self._with_versions(turn.request, completion))

    async def suspend(self) -> None:
        """Take back what the open turns have so far. They are sent again with that as their beginning."""
        if self._open and self._limits:
            by_rank = await self._learner.ask_each(lambda: {self._rank: SuspendSampling()}, "the unfinished replies")
            for number, so_far in by_rank[self._rank].items():
                turn = self._open[number]
                turn.request = replace(turn.request, begun=self._with_versions(turn.request, so_far))
        self._limits = None

    def close(self) -> None:
        while self._open:
            _, turn = self._open.popitem()
            turn.answer.cancel()

    def _with_versions(self, request: GenerationRequest, completion: Completion) -> Completion:
        versions, start = (request.begun.versions, len(request.begun.ids)) if request.begun else ((), 0)
        if len(completion.ids) > start:
            versions = with_version(versions, start, self._version())
        return replace(completion, versions=versions)

    def _wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

    def _request(self) -> SampleTurns:
        """Return the next request, with the turns that the learner does not have yet.

        After memory has run out the limits are new and the sampler has forgotten everything, so all are sent again.
        """
        anew = self._limits != self._learner.limits
        self._limits = self._learner.limits
        turns = {number: turn.request for number, turn in self._open.items() if anew or number > self._last_sent}
        self._last_sent = max(self._last_sent, *self._open)
        ended = self._ended
        self._ended = []
        return SampleTurns(
            turns=turns,
            ended=ended,
            anew=anew,
            longest=max(turn.request.max_length for turn in self._open.values()),
            sampling=self._sampling,
            eos_ids=self._eos_ids,
            # Unless an update follows, there is no use in keeping the prompts' activations.
            limits=self._limits if self._learned_from else replace(self._limits, kept_tokens=0),
            greedy=self._greedy,
            batch_size=len(self._open) if self._one_batch else 0,
        )
