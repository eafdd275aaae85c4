"""Whether a run ends before its last step."""

from __future__ import annotations

import contextlib
import shlex

from headway.config.command import Command
from headway.controller.records import RunRecords
from headway.events import CallbackNames, CallCallback, Incident, Metrics
from headway.runtime.process import programs
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.caller_link import CallerLink
from headway.runtime.waiting import OverdueError
from headway.stacks import take
from headway.store import metrics
from headway.store.plateau import Plateau
from headway.utils.text import scrub

_STACK_SECONDS = 2.0


class Stopper:
    """Is asked after each step, replayed ones included, once that is recorded.

    It decides only at the newest recorded step, and from the lines on disk. So a restart changes no decision.
    """

    def __init__(self, command: Command, records: RunRecords, caller: CallerLink, reporter: Reporter) -> None:
        self.reason: str | None = None  # completes "Stopped at step 3 of 10, because ..."
        self._early_stop = command.config.early_stop
        self._deadlines = command.config.deadlines
        self._callbacks: CallbackNames | None = command.details
        self._records = records
        self._caller = caller
        self._reporter = reporter
        self._cursor = metrics.Cursor()
        self._newest: Metrics = {}
        self._plateau = Plateau()
        self._caller_is_frozen = False

    async def begin(self, step: int) -> None:
        """Note that the loop starts, or starts over, from the checkpoint of this step.

        A restart may have come between that checkpoint and the step's review, so the step is reviewed here.
        """
        self.reason = None
        await self._decide(step)

    async def review(self, line: Metrics) -> None:
        """Set `reason` if the run is to end with this step."""
        await self._decide(line["step"])

    async def stops_early(self) -> bool:
        """Return whether `early_stop` ends the run at its newest recorded step. If so, set `reason`."""
        if not self._early_stop:
            return False
        await self._read_new_lines()
        count = self._plateau.evaluations
        if count < self._early_stop.patience:
            return False
        evaluations = f"{count} evaluations in a row" if count > 1 else "an evaluation"
        self.reason = f"{evaluations} brought no new best (early_stop.patience). {self._about_the_best()}"
        return True

    def _about_the_best(self) -> str:
        best = self._plateau.best_step
        if not best or best == self._records.first_step:
            return f"No step scored as well as {f'step {best}, where it was forked' if best else 'the starting model'}"
        folder = str(self._records.folder.path)
        export = shlex.join(["headway", "export", folder, f"{folder}-best", "--checkpoint", str(best)])
        return f"The best is step {best}, which `{export}` writes out"

    async def _decide(self, step: int) -> None:
        if step == self._records.first_step or step < self._records.last_step:
            return
        if self._callbacks:
            await self._call_back(self._callbacks)
        if self._caller.asked_to_finish:
            self.reason = "stop() was called"
        await self.stops_early()

    async def _read_new_lines(self) -> None:
        records = self._records
        update = await records.on_disk(lambda: metrics.follow(records.folder.path, self._cursor), "metrics.jsonl")
        self._cursor = update.cursor
        if update.from_start:
            self._plateau = Plateau()
        self._plateau.note(update.lines)
        if update.lines:
            self._newest = update.lines[-1]

    async def _call_back(self, callbacks: CallbackNames) -> None:
        """Offer the newest line to each callback in turn. The caller times them, and leaves out a step they have had.

        If the caller itself is frozen, the questions wait for it in order, and training does not.
        """
        await self._read_new_lines()
        for name in callbacks.names:
            seconds = 0 if self._caller_is_frozen else self._deadlines.callback + self._deadlines.stall
            try:
                wants_to_stop = await self._caller.ask(
                    CallCallback(name, self._newest),
                    what=f"the answer to step {self._newest['step']}",
                    whom=f"the callback {name}",
                    seconds=seconds,
                )
            except OverdueError as error:
                if not self._caller_is_frozen:
                    await self._report_frozen(name, callbacks.pid, error)
                self._caller_is_frozen = True
                continue
            self._caller_is_frozen = False
            if wants_to_stop:
                self.reason = f'the callback {name} returned "stop"'

    async def _report_frozen(self, name: str, pid: int, error: OverdueError) -> None:
        stack = ""
        if command := take.py_spy_command(pid):
            with contextlib.suppress(OverdueError, OSError):
                _, stack = await programs.run(command, what="a stack", seconds=_STACK_SECONDS)
        incident = Incident(
            kind=f"callback-{name}",
            summary=f"{error} Your whole process (pid {pid}) is silent.",
            action="Training goes on. The callbacks get the steps in order once that process runs again.",
            advice="Look for a long call that holds the GIL, such as a regular expression, and move it to another "
            "process. If it is only slow, raise deadlines.callback.",
            evidence={"Its threads": scrub(stack)},  # not "Stack", which would be read for its main thread
            step=self._newest["step"],
        )
        await self._reporter.incident(incident)
