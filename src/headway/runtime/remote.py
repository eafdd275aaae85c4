"""A server that the run depends on: tried before step 1, and waited for when it goes down."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from headway.config.tables import Deadlines
from headway.errors import GaveUpError, InputError
from headway.events import Incident
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import now, pause, wait
from headway.utils.text import duration

_LONGEST_PAUSE = 10.0


class DownError(Exception):
    """The server is not serving. The message completes a sentence that starts with its name."""

    def __init__(self, what: str, output: str = "", evidence: Mapping[str, str] | None = None) -> None:
        super().__init__(what)
        self.evidence = {"Last output": output, **(evidence or {})}


class Remote:
    """Checks that a server is up. In an outage, all callers wait for one shared recovery, which probes it."""

    def __init__(
        self, kind: str, title: str, probe: Callable[[], Awaitable[object]], deadlines: Deadlines, reporter: Reporter
    ) -> None:
        """probe() makes a harmless request under its own deadline, or raises DownError."""
        self.name = f"{kind} {title}"
        self.slug = f"{kind}-{title}"
        self._probe = probe
        self._deadlines = deadlines
        self._reporter = reporter
        self._recovery: asyncio.Task[bool] | None = None

    async def try_first(self, *, patiently: bool) -> None:
        """Probe the server before its first use, and raise InputError if it is down.

        With `patiently`, as after a restart of the controller, wait for it as in any other outage.
        """
        if patiently:
            await self.recover()
        elif error := await self._probe_error():
            raise InputError(f"The {self.name} {error}. Check its settings, and that it runs.")

    async def ready(self) -> None:
        """Wait out any recovery that is under way."""
        if self._recovery and not self._recovery.done():
            await self.recover()

    async def recover(self) -> bool:
        """After a failed request: return once the server is up, and whether it had been down. Raises GaveUpError."""
        if self._recovery is None or self._recovery.done():
            self._recovery = asyncio.ensure_future(self._recover())
        limit = self._deadlines.outage + 3 * self._deadlines.startup  # a backstop: the recovery times itself
        return await wait(asyncio.shield(self._recovery), what="a sign of life", whom=f"the {self.name}", seconds=limit)

    async def giving_up(self, error: DownError, advice: str) -> GaveUpError:
        """Return the error that ends the run, because the server is up and yet will not serve it."""
        summary = f"The {self.name} {error}."
        incident = Incident(kind=f"gave-up-{self.slug}", summary=summary, action="Gave up.", advice=advice)
        return await self._reporter.giving_up(incident)

    def close(self) -> None:
        if self._recovery:
            self._recovery.cancel()

    async def _recover(self) -> bool:
        began = now()
        limit = self._deadlines.outage
        delay = 0.25
        error = await self._probe_error()
        if error is None:
            return False
        incident = Incident(
            kind=f"outage-{self.slug}",
            summary=f"The {self.name} {error}.",
            action=f"Waiting up to {duration(limit)} (deadlines.outage) for it to come back.",
            advice="Look at that server's own log.",
            evidence=error.evidence,
        )
        await self._reporter.incident(incident, every_time=True)
        while (left := began + limit - now()) > 0:
            delay = min(2 * delay, _LONGEST_PAUSE)
            await pause(min(delay, left))
            error = await self._probe_error()
            if error is None:
                self._reporter.notice(f"The {self.name} is back after {duration(now() - began)}.")
                return True
        incident = Incident(
            kind="gave-up-outage",
            summary=f"The {self.name} has been down for {duration(now() - began)}: it {error}.",
            action="Gave up (deadlines.outage).",
            advice="Bring it back, and run the same command to resume.",
            evidence=error.evidence,
        )
        raise await self._reporter.giving_up(incident)

    async def _probe_error(self) -> DownError | None:
        try:
            await self._probe()
        except DownError as error:
            return error
        return None
