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
from headway.events import Job, Notice, Outcome, Question, Response, Started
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
        on_failure: Callable[[Outcome], Awaitable[None]],
        answers: Answers,
    ) -> None:
        """on_failure is awaited if training ends badly. A refusal at the start, or a signal, is no such end."""
        self._job = job
        self._relay = relay
        self._on_failure = on_failure
        self._answers = answers
        self._answering: set[asyncio.Task[None]] = set()
        self._started = False  # whether training has begun
        self._mark = tree.new_mark()
        self._signals: list[int] = []
        self._ending: Outcome | BaseException | None = None
        self._alive_at = now()

    def run(self) -> Outcome:
        thread = threading.Thread(target=self._work, name="headway", daemon=True)
        patience = self._job.patience
        with self._forwarding_signals():
            thread.start()
            try:
                block(
                    lambda: self._ending is not None,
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
        if isinstance(self._ending, BaseException):
            raise self._ending
        assert self._ending is not None
        return self._ending

    def _work(self) -> None:
        try:
            self._ending = waiting.run(self._supervise())
        except BaseException as error:
            self._ending = error

    async def _supervise(self) -> Outcome:
        job = self._job
        stopped = asyncio.get_running_loop().create_future()
        listening = asyncio.ensure_future(self._act_on_signals(stopped))
        if job.folder:
            outcome = await self._run_in(job.folder, stopped)
        else:
            outcome = await self._run_keeper(stopped, [])
        if self._trained(outcome) and outcome.exit_code in (InputError.exit_code, GaveUpError.exit_code):
            await self._on_failure(outcome)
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
            return await self._keeper.run(stopped)
        except HeadwayError as error:
            return Outcome(error.exit_code, str(error))

    def _handle(self, message: object) -> None:
        if isinstance(message, Question):
            task = asyncio.ensure_future(self._answer(message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
            return
        if isinstance(message, Started):
            self._started = True
        self._relay(message)

    async def _answer(self, question: Question) -> None:
        try:
            response = Response(question.key, await self._answers[type(question.body)](question.body))
        except HeadwayError as error:
            response = Response(question.key, refusal=Outcome(error.exit_code, str(error)))
        self._keeper.send(response)

    def _trained(self, outcome: Outcome) -> bool:
        """Return whether this outcome is the run's. Input that is refused at the start leaves the run as it was."""
        return self._job.trains and (self._started or outcome.exit_code != InputError.exit_code)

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

    @contextlib.contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        handlers = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), self._on_stop)
        handlers[signal.SIGTSTP] = self._on_suspend
        if threading.current_thread() is not threading.main_thread():
            handlers = {}
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup
            handlers.pop(signal.SIGHUP, None)
        earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_stop(self, number: int, _: FrameType | None) -> None:
        self._signals.append(number)

    def _on_suspend(self, number: int, _: FrameType | None) -> None:
        """Suspend and resume the whole run. Ctrl-Z reaches only this process: the others have their own sessions."""
        processes = tree.family(self._mark)
        tree.send(processes, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        tree.send(reversed(processes), signal.SIGCONT)
