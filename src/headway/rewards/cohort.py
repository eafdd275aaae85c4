"""What one reward's work on several groups has in common, when it scores each as it ends."""

from __future__ import annotations

import asyncio

from headway.runtime.waiting import follow


class Cohort:
    """The groups that were drawn together. Only beside the others does one group's failure show what is wrong."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.timeouts = 0  # of single samples, since the last success
        self.unfinished = size
        self._untried = size
        self._known: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def tried(self, *, works: bool) -> None:
        """Note a group's first try. Return once the reward is known to work, or has failed on every group."""
        self._untried -= 1
        if (works or not self._untried) and not self._known.done():
            self._known.set_result(None)
        if not self._known.done():
            await follow(asyncio.shield(self._known), what="the other groups' scores", whom="the reward")
