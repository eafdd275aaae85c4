"""Rounds, collected and journalled in order, up to `max_lag` steps before they are learned from."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from headway.runtime.waiting import follow
from headway.types import DataCursor, RolloutBatch


class RolloutPrefetcher:
    def __init__(
        self, collect: Callable[[int, DataCursor], Awaitable[RolloutBatch]], max_lag: int, last_step: int
    ) -> None:
        self._collect, self._max_lag, self._last_step = collect, max_lag, last_step
        self._rounds: deque[asyncio.Task[RolloutBatch]] = deque()

    @property
    def begun(self) -> bool:
        """Whether the next step's round is here, or on its way."""
        return bool(self._rounds)

    async def take(self, step: int, position: DataCursor) -> RolloutBatch:
        """Return this step's round. The weights of the step before it must have been published.

        No round is begun sooner than that allows, which is the bound on staleness.
        """
        for later in range(step + len(self._rounds), min(step + self._max_lag, self._last_step) + 1):
            before = self._rounds[-1] if self._rounds else None
            self._rounds.append(asyncio.ensure_future(self._after(before, later, position)))
        batch = await _finished(self._rounds[0])
        self._rounds.popleft()
        return batch

    async def settle(self) -> None:
        """Return once the sampler is idle."""
        if self._rounds:
            await _finished(self._rounds[-1])

    def cancel(self) -> None:
        """What has been journalled will be replayed, and the rest drawn again, so no prompt is skipped."""
        while self._rounds:
            self._rounds.pop().cancel()

    async def _after(self, before: asyncio.Task[RolloutBatch] | None, step: int, position: DataCursor) -> RolloutBatch:
        return await self._collect(step, (await _finished(before)).metadata.position if before else position)


async def _finished(task: asyncio.Task[RolloutBatch]) -> RolloutBatch:
    return await follow(asyncio.shield(task), what="a round", whom="the sampler")
