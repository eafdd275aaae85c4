"""The user's callbacks, which run in the caller after each step."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import traceback
from collections import deque
from collections.abc import Callable, Mapping

from headway.events import CallCallback, Incident, Metrics, Started
from headway.runtime import waiting
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, WorkerThread, now
from headway.utils.text import duration, summarize

Callback = Callable[[Metrics], object]

STOP = "stop"


class Callbacks:
    """Answers the controller's CallCallback. It outlives every restart, so it knows which steps are new."""

    def __init__(self, functions: Mapping[str, Callback], seconds: float, reporter: Reporter) -> None:
        self._runners = {name: _Runner(name, function, seconds, reporter) for name, function in functions.items()}
        self._resumed_after: int | None = None  # the steps up to this one are an earlier command's

    @property
    def in_a_callback(self) -> bool:
        """Whether the code that asks was called by a callback."""
        return any(runner.thread.is_current for runner in self._runners.values())

    def hear(self, message: object) -> None:
        if isinstance(message, Started) and self._resumed_after is None:
            self._resumed_after = message.step

    async def answer(self, question: CallCallback) -> bool:
        """Call a callback if the step is new to it, and return whether it has asked to stop."""
        runner = self._runners[question.name]
        if question.metrics["step"] > max(runner.last_step, self._resumed_after or 0):
            runner.queue(question.metrics)
        await runner.catch_up()
        return runner.wants_to_stop

    async def finish(self) -> None:
        """Let the callbacks have the steps that are still queued, unless they hang."""
        for runner in self._runners.values():
            await runner.catch_up(even_if_behind=True)

    def close(self) -> None:
        """Begin no more calls."""
        for runner in self._runners.values():
            runner.close()


class _Runner:
    """Calls one callback with each step in order, in a thread of its own, so that it holds up no other for long."""

    def __init__(self, name: str, function: Callback, seconds: float, reporter: Reporter) -> None:
        self.thread = WorkerThread(f"callback {name}")
        self.last_step = 0  # the newest that was queued
        self.wants_to_stop = False
        self._name = name
        self._function = function
        self._seconds = seconds
        self._reporter = reporter
        self._unfinished = deque[int]()  # the step of the call under way, and those that queue behind it
        self._call_began = now()
        self._last_call: asyncio.Future[None] | None = None
        self._behind = False  # whether it has missed its deadline, and not caught up since
        self._overdue_step = 0  # the newest step at which it did
        self._incidents = deque[Incident]()  # not yet reported

    def queue(self, metrics: Metrics) -> None:
        if not self._unfinished:
            self._behind = False
            self._call_began = now()
        self.last_step = metrics["step"]
        self._unfinished.append(self.last_step)
        self._last_call = self.thread.submit(functools.partial(self._call, dict(metrics)))

    async def catch_up(self, *, even_if_behind: bool = False) -> None:
        """Wait for the queued calls, each up to its deadline, and report what went wrong in them."""
        worth_waiting = not self._behind or (even_if_behind and self._step_under_way != self._overdue_step)
        if self._last_call and worth_waiting:
            try:
                await waiting.wait(
                    asyncio.shield(self._last_call),
                    what=f"step {self.last_step}",
                    whom=f"the callback {self._name}",
                    seconds=self._seconds,
                    moved=lambda: self._call_began,
                )
            except OverdueError:
                self._note_overdue()
        while self._incidents:
            await self._reporter.incident(self._incidents.popleft())

    def close(self) -> None:
        self.thread.close()
        if step := self._step_under_way:
            missed = f", so it did not get the later steps, up to {self.last_step}" if step < self.last_step else ""
            text = f"The run has ended with the callback {self._name} still busy with step {step}{missed}."
            self._reporter.warn_once(text, text)

    @property
    def _step_under_way(self) -> int | None:
        with contextlib.suppress(IndexError):  # the thread may finish at any moment
            return self._unfinished[0]
        return None

    def _call(self, metrics: Metrics) -> None:
        step = metrics["step"]
        self._call_began = now()
        try:
            result = self._function(metrics)
            if inspect.iscoroutine(result):
                result = waiting.run(result)
            self._note_result(result, step)
        except BaseException as error:
            self._note_error(error, step)
        finally:
            self._unfinished.popleft()

    def _note_result(self, result: object, step: int) -> None:
        if isinstance(result, str) and result == STOP:
            self.wants_to_stop = True
        elif result is True or (isinstance(result, str) and result.strip().lower() == STOP):
            incident = Incident(
                kind=f"warning-callback-{self._name}",
                summary=f'The callback {self._name} returned {result!r}, but only "{STOP}" ends a run.',
                action="Training goes on.",
                advice=f'Return "{STOP}" to end the run, and otherwise None.',
                step=step,
            )
            self._incidents.append(incident)

    def _note_error(self, error: BaseException, step: int) -> None:
        advice = f'The stack shows where. To end the run, return "{STOP}": raising does not.'
        if isinstance(error, KeyError):
            advice += " Only evaluated steps have the eval_ metrics, so read those with metrics.get()."
        own_frames = error.__traceback__.tb_next if error.__traceback__ else None
        incident = Incident(
            kind=f"callback-{self._name}",
            summary=f"The callback {self._name} raised {summarize(error).rstrip('.')} at step {step}.",
            action="Training goes on, and it still gets the later steps.",
            advice=advice,
            evidence={"Stack": "".join(traceback.format_exception(type(error), error, own_frames))},
            step=step,
        )
        self._incidents.append(incident)

    def _note_overdue(self) -> None:
        step = self._step_under_way
        if step is None or step == self._overdue_step:
            return
        self._behind = True
        self._overdue_step = step
        incident = Incident(
            kind=f"slow-callback-{self._name}",
            summary=f"The callback {self._name} has not returned from step {step} after {duration(self._seconds)}.",
            action="Training goes on without waiting for it. If it returns, it gets the steps since then, in order.",
            advice="The stack shows where it is. If it is only slow, raise deadlines.callback.",
            evidence={"Stack": self.thread.stack()},
            step=step,
        )
        self._incidents.append(incident)
