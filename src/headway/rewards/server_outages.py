"""Tell a reward's bad input from an outage of the server behind it, and wait for that server."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from headway.rewards.calls import RewardCall, TrainerState
from headway.types import Failure
from headway.workers import outages
from headway.workers.calls import Scores
from headway.workers.outages import Outages
from headway.workers.pool import Pool, Result


class RewardServer:
    """Finds out whether the server that a reward calls is down, and waits for it.

    headway does not know that server. So it repeats a call that has succeeded, whose input is known to be good.
    """

    def __init__(self, title: str, pool: Pool, seconds: float | None, waits: Outages) -> None:
        self._who = f"reward {title}"
        self._pool = pool
        self._seconds = seconds
        self._outages = waits
        self._good_call: RewardCall | None = None
        self._good_call_connected = False

    @property
    def has_answered(self) -> bool:
        return self._good_call is not None

    def note_success(self, call: RewardCall, scores: Scores) -> None:
        """Remember a successful call, to probe the server with.

        One that opened a connection is preferred, since a reward may score some completions without its server.
        """
        if scores.connected or not self._good_call_connected:
            self._good_call = call
            self._good_call_connected = scores.connected

    async def ready(self) -> None:
        """Hold back a call while the server is being waited for."""
        await self._outages.ready(self._who)

    async def works(self, state: TrainerState) -> bool:
        """Return whether the reward can still score good input, so that another input is to blame for a failure."""
        if self._good_call is None:
            return False
        result = await self._call(replace(self._good_call, state=state))
        return isinstance(result, Scores)

    async def wait_if_down(self, failures: Sequence[Failure], others: Sequence[RewardCall]) -> bool:
        """Return once the server is up, and whether it had been down. Raises GaveUpError.

        others: the calls to try in turn if none has succeeded yet.
        """
        remote = [failure for failure in failures if failure.remote]
        timed_out = any(failure.kind == "overdue" for failure in failures)
        may_be_down = bool(remote) or (timed_out and self.has_answered)
        if not may_be_down:
            return False
        with_address = next((failure for failure in remote if failure.address), None)
        untried = itertools.cycle(others)

        async def probe() -> None:
            if with_address:
                async with self._pool.lease(f"the {self._who}") as child:
                    await outages.try_connecting(self._pool, child, with_address)
            if self._good_call:
                result = await self._call(replace(self._good_call, state=others[0].state))
                if isinstance(result, Failure):
                    raise outages.down(result)
                return
            for call in itertools.islice(untried, 2):  # two, since the first may be the bad input
                result = await self._call(call)
                if not suggests_outage(result):
                    return
            assert isinstance(result, Failure)
            raise outages.down(result)

        return await self._outages.recover(self._who, probe)

    async def _call(self, call: RewardCall) -> Result:
        (result,) = await self._pool.map([call], what=f"a trial of the {self._who}", seconds=self._seconds, urgent=True)
        assert result
        return result


def suggests_outage(result: Result) -> bool:
    """Return whether a call timed out or lost its server, either of which an outage would explain."""
    return isinstance(result, Failure) and (result.remote or result.kind == "overdue")
