"""How working code tells its supervisor that it is moving. Outside a worker these calls do nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum


class Pace(Enum):
    """What counts as progress during a phase."""

    STEADY = "steady"  # only ticks
    OPAQUE = "opaque"  # a library call that cannot tick: CPU time or I/O, for up to deadlines.startup
    PATIENT = "patient"  # may rightly sleep, as a download does: anything but being stopped, for as long


class _Reporter:
    """The phase that this process is in, and where its progress is sent."""

    def __init__(self) -> None:
        self.send: Callable[[str, Pace, bool], None] = lambda doing, pace, changed: None
        self.doing = "starting"
        self.pace = Pace.OPAQUE
        self.defer: Callable[[], None] | None = None
        self.lock = threading.RLock()  # or another thread might report a phase just after it has ended

    def enter(self, doing: str, pace: Pace) -> None:
        with self.lock:
            self.doing = doing
            self.pace = pace
            self.send(doing, pace, True)


_reporter = _Reporter()


def report_to(send: Callable[[str, Pace, bool], None]) -> None:
    """Route this process's progress to send(doing, pace, whether the phase has just changed)."""
    _reporter.send = send


def defer_ticks(defer: Callable[[], None] | None) -> None:
    """Have `tick` call this instead, for work that a GPU does later. Whoever sees that work end calls `finished`."""
    _reporter.defer = defer


def tick() -> None:
    """Say that a piece of work is done: a layer, a token, a block of bytes. Cheap enough for hot loops."""
    if _reporter.defer:
        _reporter.defer()
    else:
        finished()


def finished() -> None:
    """Report progress now, even while ticks are deferred."""
    with _reporter.lock:
        _reporter.send(_reporter.doing, _reporter.pace, False)


@contextmanager
def phase(doing: str, pace: Pace = Pace.STEADY) -> Iterator[None]:
    """Name what this process is doing, for `headway status` and incidents."""
    outer = _reporter.doing, _reporter.pace
    _reporter.enter(doing, pace)
    try:
        yield
    finally:
        _reporter.enter(*outer)
