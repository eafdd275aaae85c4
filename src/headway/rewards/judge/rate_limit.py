"""Wait out a rate limit as an outage. A small probe might get through, so the requests themselves try again."""

from __future__ import annotations

from headway.events import Incident
from headway.rewards.judge.answers import BusyError
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import now, pause, wait
from headway.utils.text import duration

_WORTH_A_WORD = 5.0  # seconds of being limited
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 20.0  # unless the server asks for more


class RateLimit:
    """Knows for how long no request to a server has got through."""

    def __init__(self, remote: Remote, seconds: float, reporter: Reporter) -> None:
        """`seconds` is how long that may last."""
        self._remote = remote
        self._seconds = seconds
        self._reporter = reporter
        self._since: float | None = None
        self._reported = False

    def got_through(self) -> None:
        self._since = None

    async def wait_out(self, busy: BusyError) -> None:
        """Return when the request is to be made again. Raises GaveUpError."""
        if self._since is None:
            self._since = now()
        lasted, name = now() - self._since, self._remote.name
        if lasted > self._seconds:
            error = DownError(f"has refused every request for {duration(lasted)} (deadlines.outage): it {busy}")
            raise await self._remote.giving_up(error, "Raise that limit with the provider, and run again to resume.")
        delay = busy.seconds or min(max(_SHORTEST_PAUSE, lasted), _LONGEST_PAUSE)
        delay = min(delay, self._seconds - lasted + _SHORTEST_PAUSE)
        if lasted + delay > _WORTH_A_WORD and not self._reported:
            self._reported = True
            incident = Incident(
                kind=f"rate-limit-{self._remote.slug}",
                summary=f"The {name} is limiting the rate: it {busy}.",
                action=f"Waiting up to {duration(self._seconds)} (deadlines.outage) each time. No group is lost.",
                advice="Lower judge.concurrency or judge.max_chars, or raise that limit with the provider.",
            )
            await self._reporter.incident(incident)
        await wait(pause(delay), what="the end of its rate limit", whom=f"the {name}", seconds=2 * delay + 10)
