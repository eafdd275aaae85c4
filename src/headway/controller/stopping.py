"""Whether a run ends before its last step."""

from __future__ import annotations

from headway.config.command import Command
from headway.controller.records import RunRecords
from headway.events import Metrics
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.caller_link import CallerLink


class Stopper:
    """Is asked after each step, replayed ones included, once that is recorded."""

    def __init__(self, command: Command, records: RunRecords, caller: CallerLink, reporter: Reporter) -> None:
        self.reason: str | None = None  # completes "Stopped at step 3 of 10, because ..."

    async def begin(self, step: int) -> None:
        """Note that the loop starts, or starts over, from the checkpoint of this step."""

    async def review(self, line: Metrics) -> None:
        """Set `reason` if the run is to end with this step."""
