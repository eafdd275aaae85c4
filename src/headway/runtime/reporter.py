"""Report notices and incidents to the user: at once on the display, and permanently in the run folder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from headway.errors import GaveUpError
from headway.events import Incident, Notice
from headway.runtime.waiting import OverdueError, offload
from headway.stacks import meaning
from headway.store import incidents
from headway.utils.text import scrub, shorten

_WRITE_SECONDS = 2.0  # the disk may be the very fault being reported
_PRINTED = ("Stack", "Last output")  # evidence that a program wrote; the rest may be the model's own words


class Reporter:
    """Sends notices and warnings to the display, and writes incidents to the run folder if there is one."""

    def __init__(self, folder: Path | None, send: Callable[[object], None]) -> None:
        self.folder = folder
        self.send = send
        self._warned_topics: set[str] = set()
        self.last_failure: Incident | None = None  # the latest fault that cost an episode

    def notice(self, text: str) -> None:
        self.send(Notice(scrub(text)))

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self.send(Notice(scrub(text), warning=True))

    async def incident(self, incident: Incident, *, every_time: bool = False, advise: bool = False) -> None:
        """Record an incident, and warn of it: once for each kind, unless `every_time` is set.

        The warning says what was done about it, or with `advise`, what the user should try.
        """
        if every_time:
            self._warned_topics.discard(incident.kind)
        follow_up = incident.advice if advise else incident.action
        self.warn_once(incident.kind, f"{incident.summary} {follow_up}{self.pointer(incident)}")
        await self._write(incident)

    async def episode_failed(self, incident: Incident, *, every_time: bool = False) -> None:
        """Report an incident that cost an episode, and keep it as `last_failure`."""
        self.last_failure = incident
        await self.incident(incident, every_time=every_time)

    async def giving_up(self, incident: Incident) -> GaveUpError:
        """Record the incident, and return the error that ends the run with it."""
        if await self._write(incident):
            details = self.pointer(incident)
        else:
            details = "".join(f"\n\n{name}:\n{shorten(text, 3000)}" for name, text in incident.evidence.items() if text)
        return GaveUpError(f"{incident.summary} {incident.action} {incident.advice}{details}")

    def pointer(self, incident: Incident) -> str:
        """Return " See FILE" for the incident's file, or nothing if there is no run folder."""
        return f" See {incidents.path_of(self.folder, incident.kind)}" if self.folder else ""

    async def _write(self, incident: Incident) -> bool:
        """Write the incident to the run folder with its secrets hidden, and return whether that worked."""
        if reading := meaning.of_dump(incident.evidence.get("Stack", "")):
            incident = replace(incident, evidence={"What the stack shows": f"It was {reading}.", **incident.evidence})
        printed = {name: scrub(text) for name, text in incident.evidence.items() if name in _PRINTED}
        incident = replace(incident, summary=scrub(incident.summary), evidence={**incident.evidence, **printed})
        if folder := self.folder:
            with contextlib.suppress(OSError, OverdueError):
                await offload(lambda: incidents.record(folder, incident), what="an incident", seconds=_WRITE_SECONDS)
                return True
        return False
