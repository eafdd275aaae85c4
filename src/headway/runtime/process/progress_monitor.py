"""Whether a process is making progress, judged from its pulses and, where it cannot send any, from the kernel."""

from __future__ import annotations

import time

import psutil

from headway.events import Patience, ProgressReport
from headway.runtime.process import tree
from headway.runtime.process.faults import Kind
from headway.runtime.waiting import now
from headway.utils.progress import Pace

# Data renews the start-up deadline only at the pace of a download, and not at that of a loop which polls a file.
_LEAST_BYTES, _LEAST_BYTES_A_SECOND = 1 << 20, 50_000


class ProgressMonitor:
    def __init__(self, process: psutil.Process, patience: Patience) -> None:
        self._process, self._patience = process, patience
        self.pulse, self.since = ProgressReport("starting", Pace.OPAQUE), time.time()
        self.moved = now()  # the last sign of life
        self._advanced = now()  # the last sign of real progress, which CPU time alone is not
        self._activity, self._bytes = (0.0, 0), 0
        self._allowance: float | None = None
        self._data_step = max(_LEAST_BYTES, _LEAST_BYTES_A_SECOND * patience.startup)

    def allow(self, seconds: float | None) -> None:
        """Begin a call of this length, during which no pulse can come, or end one."""
        self._allowance, self._advanced = seconds, now()

    def hear(self, pulse: ProgressReport | None = None) -> None:
        self.moved = self._advanced = now()
        if pulse is not None:
            self.since = pulse.since or (self.since if pulse.doing == self.pulse.doing else time.time())
            self.pulse = pulse

    def trouble(self, printed: int) -> tuple[Kind, float] | None:
        """Return what is wrong and for how many seconds. `printed` bytes of its I/O were only output."""
        pace = Pace.PATIENT if self._allowance else self.pulse.pace
        if pace is not Pace.STEADY:
            cpu, moved = tree.activity(self._process)
            if not tree.is_stopped(self._process) and (pace is Pace.PATIENT or (cpu, moved) != self._activity):
                self.moved = now()
            if not self._allowance and moved - printed > self._bytes + self._data_step:
                self._advanced, self._bytes = now(), moved - printed
            self._activity = cpu, moved
            if (seconds := now() - self._advanced) > (self._allowance or self._patience.startup):
                return "frozen" if tree.is_stopped(self._process) else "overdue", seconds
        if (seconds := now() - self.moved) > self._patience.stall:
            return "frozen", seconds
        return None
