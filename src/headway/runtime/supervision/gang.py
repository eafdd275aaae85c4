"""Ranks that enter collectives together: one's fault ends them all, and the culprit is named, not those who wait."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from headway.runtime.process.faults import Fault
from headway.runtime.process.supervised import Supervised
from headway.runtime.waiting import now, pause, together

_SILENT = 0.8  # seconds without a heartbeat: stopped, cut off, or holding the GIL
_RANKS_AT_FULL_RATE = 32


def sparseness_for(ranks: int, stall: float) -> int:
    """Return how many times less often each of so many ranks is to report.

    Hearing from hundreds at the usual rate would keep the controller busy. Each still reports often within `stall`.
    """
    return max(1, min(math.ceil(ranks / _RANKS_AT_FULL_RATE), int(stall / 4)))


class Gang:
    """Watches a set of ranks, and closes them all when one of them ends."""

    def __init__(self, ranks: Sequence[Supervised], on_fault: Callable[[Fault], None]) -> None:
        """on_fault is called once all the ranks are gone, and before `ended` is done."""
        self.ranks = ranks
        self._on_fault = on_fault
        self._one_ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for rank in ranks:
            rank.ended.add_done_callback(lambda _: self._one_ended.cancel())
        self.ended: asyncio.Task[None] = asyncio.ensure_future(self._watch())

    async def close(self) -> None:
        await together(rank.close() for rank in self.ranks)

    async def _watch(self) -> None:
        first: Supervised | None = None
        peers = ""
        while first is None or not first.ended.done():
            await pause(unless=first.ended if first else self._one_ended)
            if first is None:
                first = self._first_to_fail()
                if first:
                    peers = "\n".join(self._describe(rank) for rank in self.ranks if rank is not first)
            self._excuse_waiters()
        await self.close()
        if fault := first.ended.result():
            self._on_fault(replace(fault, peers=peers))

    def _first_to_fail(self) -> Supervised | None:
        """Return the failing rank that has entered the fewest collectives, or in a tie, has been silent longest."""
        failing = [rank for rank in self.ranks if rank.ailing or rank.ended.done()]
        return min(failing, key=lambda rank: (rank.collectives, rank.heard), default=None)

    def _excuse_waiters(self) -> None:
        """Count waiting for another rank as progress.

        A rank that is ahead of one still at work is waiting for it. If one has gone silent, any other may be waiting.
        """
        busy = [rank for rank in self.ranks if rank.busy]
        moment = now()
        beating = [rank for rank in busy if moment - rank.heard < _SILENT * rank.launch.sparseness]
        one_is_silent = len(beating) < len(busy)
        fewest_collectives = min((rank.collectives for rank in busy), default=0)
        for rank in beating:
            if rank.collectives > fewest_collectives or one_is_silent:
                rank.excuse()

    @staticmethod
    def _describe(rank: Supervised) -> str:
        return f"{rank}: {rank.states()[0].doing}, having entered {rank.collectives} collectives"
