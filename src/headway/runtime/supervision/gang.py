"""Ranks that enter collectives together: one's fault ends them all, and the culprit is named, not those who wait."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from headway.runtime.process.faults import Fault
from headway.runtime.process.supervised import Supervised
from headway.runtime.waiting import now, pause, together

_SILENT = 0.8  # seconds without a heartbeat: stopped, cut off, or holding the GIL


class Gang:
    def __init__(self, ranks: Sequence[Supervised], on_fault: Callable[[Fault], None]) -> None:
        """on_fault is called once all the ranks are gone, and before `ended` is done."""
        self.ranks, self._on_fault = ranks, on_fault
        self._one_ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for rank in ranks:
            rank.ended.add_done_callback(lambda _: self._one_ended.cancel())
        self.ended: asyncio.Task[None] = asyncio.ensure_future(self._watch())

    async def close(self) -> None:
        await together(rank.close() for rank in self.ranks)

    async def _watch(self) -> None:
        first, peers = None, ""
        while first is None or not first.ended.done():
            await pause(unless=first.ended if first else self._one_ended)
            if first is None and (first := self._first_to_fail()):
                peers = "\n".join(self._describe(rank) for rank in self.ranks if rank is not first)
            self._excuse_waiters()
        await self.close()
        if fault := first.ended.result():
            self._on_fault(replace(fault, peers=peers))

    def _first_to_fail(self) -> Supervised | None:
        failing = [rank for rank in self.ranks if rank.ailing or rank.ended.done()]
        return min(failing, key=lambda rank: (rank.collectives, rank.heard), default=None)

    def _excuse_waiters(self) -> None:
        """A rank that is ahead of one still at work is waiting for it. So may any be, for one that has gone silent."""
        busy, moment = [rank for rank in self.ranks if rank.busy], now()
        beating = [rank for rank in busy if moment - rank.heard < _SILENT]
        behind = min((rank.collectives for rank in busy), default=0)
        for rank in beating:
            if rank.collectives > behind or len(beating) < len(busy):
                rank.excuse()

    @staticmethod
    def _describe(rank: Supervised) -> str:
        return f"{rank}: {rank.states()[0].doing}, having entered {rank.collectives} collectives"
