"""Judge whether a process is making progress: from its reports, or where it cannot send any, from the kernel."""

from __future__ import annotations

import time

import psutil

from headway.events import Patience, ProgressReport
from headway.runtime.process import tree
from headway.runtime.process.faults import Kind
from headway.runtime.waiting import now
from headway.utils.progress import Pace

# Data renews the start-up deadline only at the pace of a download, and not at that of a loop which polls a file.
_LEAST_BYTES = 1 << 20
_LEAST_BYTES_A_SECOND = 50_000


class ProgressMonitor:
    """Tracks one process's signs of life, and says when it is frozen or overdue."""

    def __init__(self, process: psutil.Process, patience: Patience) -> None:
        self._process = process
        self._patience = patience
        self.report = ProgressReport("starting", Pace.OPAQUE)  # the latest
        self.since = time.time()  # when it began what that report names
        self.moved = now()  # the last sign of life
        self._advanced = now()  # the last sign of real progress, which CPU time alone is not
        self._activity = (0.0, 0)  # its CPU seconds and bytes of I/O, at the last look
        self._data_bytes = 0  # the data that it had moved when data last counted as progress
        self._allowance: float | None = None
        self._data_step = max(_LEAST_BYTES, _LEAST_BYTES_A_SECOND * patience.startup)

    def allow(self, seconds: float | None) -> None:
        """Begin a call of this length, during which no report can come. None ends the call."""
        self._allowance = seconds
        self._advanced = now()

    def hear(self, report: ProgressReport | None = None) -> None:
        """Count this moment as progress, and keep the report if there is one."""
        self.moved = self._advanced = now()
        if report is None:
            return
        if report.since:
            self.since = report.since
        elif report.doing != self.report.doing:
            self.since = time.time()
        self.report = report

    def trouble(self, printed: int) -> tuple[Kind, float] | None:
        """Return what is wrong and for how many seconds. `printed` bytes of its I/O were only output."""
        pace = Pace.PATIENT if self._allowance else self.report.pace
        if pace is not Pace.STEADY:
            self._read_activity(pace, printed)
            seconds = now() - self._advanced
            if seconds > (self._allowance or self._patience.startup):
                kind: Kind = "frozen" if tree.is_stopped(self._process) else "overdue"
                return kind, seconds
        seconds = now() - self.moved
        if seconds > self._patience.stall:
            return "frozen", seconds
        return None

    def _read_activity(self, pace: Pace, printed: int) -> None:
        """Take signs of life and of progress from the kernel's counters, since the process cannot report any."""
        activity = tree.activity(self._process)
        seems_alive = pace is Pace.PATIENT or activity != self._activity
        if not tree.is_stopped(self._process) and seems_alive:
            self.moved = now()
        _, io_bytes = activity
        data_bytes = io_bytes - printed
        if not self._allowance and data_bytes > self._data_bytes + self._data_step:
            self._advanced = now()
            self._data_bytes = data_bytes
        self._activity = activity
