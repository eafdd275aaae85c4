"""Keep one process going until it has an outcome. The caller does this for the keeper, and it for the controller."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace

from headway.events import Finish, Handover, Job, Outcome, Started, StepDone, Stop
from headway.runtime.process.child import Child
from headway.runtime.process.faults import Fault, signal_name
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import now, pause


class Restarts:
    """Counts restarts in a row that brought no new step."""

    def __init__(self, limit: int, reporter: Reporter) -> None:
        self._limit = limit
        self._reporter = reporter
        self._count = 0

    def progressed(self) -> None:
        self._count = 0

    async def allow(self, fault: Fault) -> None:
        """Report the fault, or raise GaveUpError if it is one too many."""
        self._count += 1
        if self._count > self._limit:
            action = f"Gave up after {self._limit} restarts in a row (recovery.restarts) brought no new step."
            raise await self._reporter.giving_up(replace(fault.incident(action), kind=f"gave-up-{fault.role}"))
        incident = fault.incident(f"Restarting it ({self._count} of {self._limit}); no finished step is lost.")
        await self._reporter.incident(incident, every_time=True)


class Supervisor:
    """Starts a process with a job, relays its messages, and restarts it after a fault."""

    def __init__(self, launch: Launch, job: Job, relay: Callable[[object], None], *, stop_seconds: float) -> None:
        self._launch = launch
        self._job = job
        self._relay = relay
        self._stop_seconds = stop_seconds
        self._restarts = Restarts(job.patience.restarts, Reporter(job.folder, relay))
        self._outcome: Outcome | None = None
        self._step = -1  # the highest step that was reported, or -1 before the first report
        self._asked_to_finish = False
        self.state = "starting"
        self.child: Child | None = None

    async def run(self, stopped: asyncio.Future[int], between: Callable[[], None] = lambda: None) -> Outcome:
        """Return the child's outcome, or raise GaveUpError. between() runs after each child has gone."""
        while not stopped.done():
            child = self.child = Child(self._launch, self._handle)
            child.send(self._job)
            if self._asked_to_finish:
                child.send(Finish())
            while not (child.ended.done() or stopped.done() or self._outcome):
                await pause(unless=child.ended)
            if stopped.done():
                await self._ask_to_stop(child, stopped.result())
            await child.close()
            between()
            if self._outcome:
                return self._outcome
            fault = child.ended.result()
            if fault and not stopped.done():
                self.state = "recovering"
                self._job = replace(self._job, restarted=True)
                await self._restarts.allow(fault)
        return stopped_by(stopped.result())

    def send(self, message: object) -> None:
        """Pass a message down. A child's replacement gets a Finish too, and asks again for anything else."""
        if isinstance(message, Finish):
            self._asked_to_finish = True
        if self.child:
            self.child.send(message)

    async def _ask_to_stop(self, child: Child, signal: int) -> None:
        """Pass a signal on to the child, and give it a moment to send its outcome."""
        child.send(Stop(signal))
        deadline = now() + self._stop_seconds
        while not (child.ended.done() or self._outcome) and now() < deadline:
            await pause(0.02)

    def _handle(self, message: object) -> None:
        if isinstance(message, Outcome):
            self._outcome = message
            return
        if isinstance(message, Handover):
            self._job = replace(self._job, handovers={**self._job.handovers, message.name: message.value})
        elif isinstance(message, Started | StepDone):
            self.state = "running"
            step = message.step if isinstance(message, Started) else message.metrics["step"]
            if self._step >= 0 and step > self._step:
                self._restarts.progressed()
            self._step = max(step, self._step)
        self._relay(message)


def stopped_by(number: int) -> Outcome:
    """Return the outcome of a job that this signal stopped."""
    return Outcome(128 + number, f"Stopped by {signal_name(number)}.")
