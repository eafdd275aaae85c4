"""The top of the tree, inside the user's own process: holds the lock, forwards signals, watches the keeper."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from headway.errors import GaveUpError, HeadwayError, InputError
from headway.events import Finish, Job, Notice, Outcome, Question, Response, Started
from headway.runtime import waiting
from headway.runtime.process import boot, tree
from headway.runtime.process.supervised import Launch
from headway.runtime.supervision import keeper
from headway.runtime.supervision.folder_lease import TAKEOVER_SECONDS, FolderLease
from headway.runtime.supervision.supervisor import Supervisor
from headway.runtime.waiting import OverdueError, block, now, offload

_LOOK_SECONDS = 1.0  # between looks at whether the run folder is still there
_UNLOCKED = (
    "The file system of {} has no locks (flock). A second run on this folder is still refused, "
    "unless both start at the same moment."
)

_Handlers = dict[int, Callable[[int, FrameType | None], None]]
Answers = Mapping[type, Callable[[Any], Awaitable[object]]]
"""Who answers the controller's questions, by their type. These run on the supervising loop, and must not block it."""


class Caller:
    """Runs a job under a keeper process, and returns its outcome.

    It supervises from a thread with its own event loop, since a notebook's main thread already runs one.
    """

    def __init__(
        self,
        job: Job,
        relay: Callable[[object], None],
        answers: Answers,
        *,
        on_success: Callable[[], Awaitable[None]],
        on_failure: Callable[[Outcome], Awaitable[None]],
        on_end: Callable[[Outcome | None], None],
    ) -> None:
        """The hooks run in the supervising thread, once the job's processes have gone.

        on_success is awaited if the job has ended well, until a signal comes. on_failure is awaited if training ends
        badly: a refusal at the start, or a signal, is no such end. on_end comes last, whatever has happened.
        """
        self._job = job
        self._relay = relay
        self._answers = answers
        self._on_success = on_success
        self._on_failure = on_failure
        self._on_end = on_end
        self._answering: set[asyncio.Task[None]] = set()
        self.first_step: int | None = None  # the step after which training began, once it has
        self.is_awaited = False  # whether a thread of the user's is in `run`
        self._mark = tree.new_mark()
        self._signals: list[int] = []
        self._interruption = ""  # what to say in place of a signal's name
        self._ending: Outcome | BaseException | None = None
        self._alive_at = now()
        self._thread = threading.Thread(target=self._work, name="headway", daemon=True)

    @property
    def ended(self) -> bool:
        return self._ending is not None

    @property
    def signalled(self) -> bool:
        return bool(self._signals)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Begin the job unless it has begun, and forward signals to it until it has ended or until() is true.

        After a signal, only the job's end counts.
        """
        patience = self._job.patience
        with self._forwarding_signals():
            self.is_awaited = True
            if self._thread.ident is None:
                self._thread.start()
            try:
                block(
                    lambda: self.ended or (until() and not self._signals),
                    what="a sign of life",
                    whom="headway's supervising thread",
                    seconds=patience.stall + patience.startup,
                    moved=lambda: self._alive_at,
                    ceiling=math.inf,  # this is the whole run, whose every piece of work has a ceiling
                )
            except BaseException:
                self._signals += [signal.SIGTERM] * 2  # a second signal means: kill at once
                tree.kill(tree.family(self._mark))
                raise
            finally:
                self.is_awaited = False

    def outcome(self) -> Outcome:
        """Wait for the job's end, and return how it ended."""
        self.run()
        if isinstance(self._ending, BaseException):
            raise self._ending
        assert self._ending is not None
        return self._ending

    def ask_to_finish(self) -> None:
        """Have training end well after the step under way. Any thread may ask, once training has begun."""
        if not self.ended:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._keeper.send, Finish())

    def interrupt(self, number: int, message: str = "") -> None:
        """Stop the job as this signal would. A message takes the place of the signal's name in the outcome."""
        if not self._signals:
            self._interruption = message
            self._signals.append(number)

    def suspending_too(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile Ctrl-Z suspends the job along with this process. Other signals stay the user's."""
        return _handling({signal.SIGTSTP: self._on_suspend})

    def _work(self) -> None:
        ending: Outcome | BaseException
        try:
            ending = waiting.run(self._supervise())
        except BaseException as error:
            ending = error
        try:
            self._on_end(ending if isinstance(ending, Outcome) else None)
        finally:
            self._ending = ending

    async def _supervise(self) -> Outcome:
        job = self._job
        self._loop = asyncio.get_running_loop()
        stopped = self._loop.create_future()
        listening = asyncio.ensure_future(self._act_on_signals(stopped))
        if job.folder:
            outcome = await self._run_in(job.folder, stopped)
        else:
            outcome = await self._run_keeper(stopped, [])
        if self._trained(outcome) and outcome.exit_code in (InputError.exit_code, GaveUpError.exit_code):
            await self._on_failure(outcome)
        elif not outcome.exit_code:
            finishing = asyncio.ensure_future(self._on_success())
            while not (finishing.done() or stopped.done()):
                await waiting.pause(unless=finishing)
        listening.cancel()
        return outcome

    async def _run_in(self, folder: Path, stopped: asyncio.Future[int]) -> Outcome:
        """Run the keeper while holding the run folder's lock, and write the final status."""
        limit = self._job.patience.stall + TAKEOVER_SECONDS
        lease = await offload(lambda: FolderLease(folder, self._mark), what=f"the lock of {folder}", seconds=limit)
        if not lease.lock.enforced:
            self._relay(Notice(_UNLOCKED.format(folder), warning=True))
        watching = asyncio.ensure_future(self._stop_if_displaced(lease))
        try:
            outcome = await self._run_keeper(stopped, [lease.lock.descriptor])
            if outcome.exit_code:
                message = await self._displacement(lease, seconds=2)
                if message:
                    outcome = Outcome(GaveUpError.exit_code, message)
            with contextlib.suppress(OSError, OverdueError):
                sign_off = functools.partial(lease.sign_off, outcome, trained=self._trained(outcome))
                await offload(sign_off, what="status.json", seconds=2)
            return outcome
        finally:
            watching.cancel()
            lease.lock.close()

    async def _run_keeper(self, stopped: asyncio.Future[int], descriptors: list[int]) -> Outcome:
        job = self._job
        launch = Launch(
            role="keeper",
            module=boot.KEEPER,
            patience=job.patience,
            folder=job.folder,
            environment={tree.LINEAGE: self._mark},
            descriptors=descriptors,
        )
        self._keeper = Supervisor(launch, job, self._handle, stop_seconds=keeper.STOP_SECONDS + 1)
        try:
            outcome = await self._keeper.run(stopped)
        except HeadwayError as error:
            return Outcome(error.exit_code, str(error))
        if self._interruption and outcome.exit_code > 128:
            return Outcome(outcome.exit_code, self._interruption)
        return outcome

    def _handle(self, message: object) -> None:
        if isinstance(message, Question):
            task = asyncio.ensure_future(self._answer(message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
            return
        if isinstance(message, Started) and self.first_step is None:
            self.first_step = message.step
        self._relay(message)

    async def _answer(self, question: Question) -> None:
        try:
            response = Response(question.key, await self._answers[type(question.body)](question.body))
        except HeadwayError as error:
            response = Response(question.key, refusal=Outcome(error.exit_code, str(error)))
        self._keeper.send(response)

    def _trained(self, outcome: Outcome) -> bool:
        """Return whether this outcome is the run's. Input that is refused at the start leaves the run as it was."""
        return self._job.trains and (self.first_step is not None or outcome.exit_code != InputError.exit_code)

    async def _stop_if_displaced(self, lease: FolderLease) -> None:
        while not await self._displacement(lease, seconds=self._job.patience.startup):
            await waiting.pause(_LOOK_SECONDS)
        self._signals.append(signal.SIGTERM)

    @staticmethod
    async def _displacement(lease: FolderLease, seconds: float) -> str | None:
        with contextlib.suppress(OSError, OverdueError):  # the controller reports a bad disk
            return await offload(lease.displacement, what="the lock", seconds=seconds)
        return None

    async def _act_on_signals(self, stopped: asyncio.Future[int]) -> None:
        """Stop the run at the first signal, and kill it at the second. Each round shows that this thread is alive."""
        while True:
            self._alive_at = now()
            if self._signals and not stopped.done():
                stopped.set_result(self._signals[0])
            if len(self._signals) > 1:
                tree.kill(tree.family(self._mark))
            await waiting.pause()

    def _forwarding_signals(self) -> contextlib.AbstractContextManager[None]:
        handlers: _Handlers = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), self._on_stop)
        handlers[signal.SIGTSTP] = self._on_suspend
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup
            del handlers[signal.SIGHUP]
        return _handling(handlers)

    def _on_stop(self, number: int, _: FrameType | None) -> None:
        self._signals.append(number)

    def _on_suspend(self, number: int, _: FrameType | None) -> None:
        """Suspend and resume the whole run. Ctrl-Z reaches only this process: the others have their own sessions."""
        processes = tree.family(self._mark)
        tree.send(processes, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        tree.send(reversed(processes), signal.SIGCONT)


@contextlib.contextmanager
def _handling(handlers: _Handlers) -> Iterator[None]:
    """Meanwhile use these signal handlers, if this is the main thread. No other may set any."""
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
