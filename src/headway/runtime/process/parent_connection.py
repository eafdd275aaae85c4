"""The connection to the parent process, for a process that runs an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable

from headway.events import Job, Outcome, ProgressReport, Stop
from headway.runtime import waiting
from headway.runtime.process import supervised
from headway.runtime.process.channel import LiveChannel
from headway.runtime.process.worker import PULSE_SECONDS
from headway.runtime.waiting import OverdueError, block, pause, wait
from headway.utils import progress
from headway.utils.text import keep_secret

_JOB_SECONDS = 600.0
_BACKLOG = 1 << 16


class ParentConnection:
    """Receives the job and requests to stop, and sends progress reports and the outcome.

    The reports come from the event loop, which does all of this process's work, so they stop if it is stuck.
    """

    def __init__(
        self, connection: socket.socket, otherwise_doing: str, on_message: Callable[[object], None] | None = None
    ) -> None:
        loop = asyncio.get_running_loop()
        self._job: asyncio.Future[Job] = loop.create_future()
        self.stopped: asyncio.Future[int] = loop.create_future()  # the signal that asks us to stop
        self._channel = LiveChannel(connection, self._handle)
        self.send: Callable[[object], None] = self._channel.send
        self.hung_up = self._channel.hung_up
        self._otherwise_doing = otherwise_doing
        self._on_message = on_message
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._handle, Stop(int(number)))
        self.hung_up.add_done_callback(lambda _: self._hang_up())
        progress.report_to(lambda *_: waiting.note_progress())
        self._reporting = asyncio.ensure_future(self._keep_reporting())

    async def job(self) -> Job:
        return await wait(self._job, what="the job", whom="the parent process", seconds=_JOB_SECONDS)

    def _progress_report(self) -> ProgressReport:
        waits = waiting.current()
        if not waits:
            return ProgressReport(self._otherwise_doing, below=supervised.states())
        more = f" (and {len(waits) - 1} more)" if len(waits) > 1 else ""
        doing = f"waiting for {waits[0].what} from {waits[0].whom}{more}"
        return ProgressReport(doing, since=waits[0].since, below=supervised.states())

    def conclude(self, outcome: Outcome) -> None:
        """Stop reporting progress, send the outcome, and block until it has gone out."""
        self._reporting.cancel()
        self.send(outcome)
        with contextlib.suppress(OverdueError):
            block(self._channel.flush, what="room", whom="the parent process", seconds=_JOB_SECONDS)

    def _handle(self, message: object) -> None:
        if isinstance(message, Job):
            keep_secret(*message.secrets)
            waiting.set_ceiling(message.patience.ceiling)
            self._job.set_result(message)
        elif isinstance(message, Stop) and not self.stopped.done():
            self.stopped.set_result(message.signal)
        elif self._on_message:
            self._on_message(message)

    def _hang_up(self) -> None:
        self._job.cancel()
        self._handle(Stop(int(signal.SIGHUP)))

    async def _keep_reporting(self) -> None:
        while True:
            if self._channel.backlog < _BACKLOG:  # a suspended parent does not need old news
                self.send(self._progress_report())
            await pause(PULSE_SECONDS)
