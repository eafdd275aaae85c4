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
    """headway does not know a reward's server. So it repeats a call that has succeeded: that one's input is good."""

    def __init__(self, title: str, pool: Pool, seconds: float | None, waits: Outages) -> None:
        self._who, self._pool, self._seconds, self._outages = f"reward {title}", pool, seconds, waits
        self._good: RewardCall | None = None
        self._good_connected = False

    @property
    def has_answered(self) -> bool:
        return self._good is not None

    def note_success(self, call: RewardCall, scores: Scores) -> None:
        """Prefer a call that opened a connection. A reward may score some replies without its server."""
        if scores.connected or not self._good_connected:
            self._good, self._good_connected = call, scores.connected

    async def works(self, state: TrainerState) -> bool:
        """Return whether the reward can still score good input, so that another input is to blame for a failure."""
        return self._good is not None and isinstance(await self._call(replace(self._good, state=state)), Scores)

    async def wait_if_down(self, failures: Sequence[Failure], others: Sequence[RewardCall]) -> bool:
        """Return once the server is up, and whether it had been down. Raises GaveUpError.

        others: the calls to try in turn if none has succeeded yet.
        """
        remote = [failure for failure in failures if failure.remote]
        if not remote and not (self._good and any(failure.kind == "overdue" for failure in failures)):
            return False
        located, untried = next((failure for failure in remote if failure.address), None), itertools.cycle(others)

        async def probe() -> None:
            if located:
                async with self._pool.lease(f"the {self._who}") as child:
                    await outages.try_connecting(self._pool, child, located)
            if self._good:
                if isinstance(result := await self._call(replace(self._good, state=others[0].state)), Failure):
                    raise outages.down(result)
                return
            for call in itertools.islice(untried, 2):  # two, since the first may be the bad input
                if isinstance(result := await self._call(call), Scores) or not suggests_outage(result):
                    return
            assert isinstance(result, Failure)
            raise outages.down(result)

        return await self._outages.recover(self._who, probe)

    async def _call(self, call: RewardCall) -> Result:
        (result,) = await self._pool.map([call], what=f"a trial of the {self._who}", seconds=self._seconds)
        assert result
        return result


def suggests_outage(result: Result) -> bool:
    return isinstance(result, Failure) and (result.remote or result.kind == "overdue")
