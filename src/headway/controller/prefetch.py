"""Sample and score batches in order, up to `max_lag` steps before they are learned from."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from headway.runtime.waiting import follow
from headway.types import DataCursor, RolloutBatch

Collect = Callable[[int, DataCursor], Awaitable[RolloutBatch]]


class RolloutPrefetcher:
    """A queue of batches that are under way. With a lag of 0 it holds only the one that is being waited for."""

    def __init__(self, collect: Collect, max_lag: int, last_step: int) -> None:
        self._collect = collect
        self._max_lag = max_lag
        self._last_step = last_step
        self._batches: deque[asyncio.Task[RolloutBatch]] = deque()

    @property
    def begun(self) -> bool:
        """Whether the next step's batch is here, or on its way."""
        return bool(self._batches)

    async def take(self, step: int, cursor: DataCursor) -> RolloutBatch:
        """Return this step's batch. The weights of the step before it must have been published.

        No batch is begun more than `max_lag` steps ahead of those weights, which is the bound on staleness.
        """
        first_new = step + len(self._batches)
        last_new = min(step + self._max_lag, self._last_step)
        for later in range(first_new, last_new + 1):
            previous = self._batches[-1] if self._batches else None
            self._batches.append(asyncio.ensure_future(self._collect_after(previous, later, cursor)))
        batch = await _finished(self._batches[0])
        self._batches.popleft()
        return batch

    async def settle(self) -> None:
        """Return once the sampler is idle."""
        if self._batches:
            await _finished(self._batches[-1])

    def cancel(self) -> None:
        """Drop the batches under way. What was journalled will be replayed and the rest drawn again."""
        while self._batches:
            self._batches.pop().cancel()

    async def _collect_after(
        self, previous: asyncio.Task[RolloutBatch] | None, step: int, cursor: DataCursor
    ) -> RolloutBatch:
        if previous:
            cursor = (await _finished(previous)).metadata.position
        return await self._collect(step, cursor)


async def _finished(task: asyncio.Task[RolloutBatch]) -> RolloutBatch:
    return await follow(asyncio.shield(task), what="a round", whom="the sampler")
