"""Ask a stream for rows under a deadline, wherever it lives."""

from __future__ import annotations

import pickle
from typing import Any

from headway.config.command import Command
from headway.config.streams import Stream
from headway.data.stream_reader import ANSWER_SECONDS, Reading, StreamCall, StreamRow, StreamSpec
from headway.data.stream_request import ReadHeldRows, ReadRows
from headway.errors import InputError
from headway.events import Incident
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.caller_link import CallerLink
from headway.runtime.waiting import OverdueError, now
from headway.types import Failure
from headway.utils import machine
from headway.utils.text import scrub, shorten
from headway.workers.calls import Setup
from headway.workers.pool import Pool

_NOTICE_SECONDS = 10.0  # between lines that show how far a long read has got


class StreamFailedError(Exception):
    """The stream raised, hung or lost its process."""

    def __init__(self, stream: Stream, failure: Failure, number: int) -> None:
        rows = f"row {number + 1}" if failure.kind == "raised" else f"rows from row {number + 1} on"
        super().__init__(f"Asked for {rows}, {stream.name} {shorten(failure.what, 400).rstrip('.')}.")
        self.failure = failure
        self._deadline = "deadlines.reward" if number else "deadlines.startup"

    @property
    def advice(self) -> str:
        if self.failure.kind == "overdue":
            return f"The stack shows where it stood. If one row really takes so long, raise {self._deadline}."
        return self.failure.advice or "Fix the stream, and run the same command."

    def incident(self, kind: str, action: str) -> Incident:
        return Incident(kind=kind, summary=str(self), action=action, advice=self.advice, evidence=self.failure.evidence)

    def as_input_error(self) -> InputError:
        stack = self.failure.evidence.get("Stack", "")
        stack = stack.replace("Traceback (most recent call last):", "Its stack, most recent call last:")
        return InputError(f"{self} {self.advice}\n\n{shorten(scrub(stack), 6000)}".rstrip())


class StreamClient:
    """The controller's end of one stream, which is read by a worker of its own or by the caller."""

    def __init__(self, stream: Stream, command: Command, caller: CallerLink, reporter: Reporter) -> None:
        self.stream = stream
        self._config = command.config
        self._search_path = command.search_path
        self._caller = caller
        self._reporter = reporter
        self._pool: Pool | None = None
        self._user_files: dict[str, bytes] = {}  # apart from the rewards', whose fingerprint they are no part of
        self._number = 0  # of the next row in its pass
        self._noticed = now()

    @property
    def restartable(self) -> bool:
        return self.stream.key is None

    async def first_rows(self, count: int) -> list[StreamRow]:
        """Start the stream anew if it can be, and return up to `count` first rows. Raises StreamFailedError."""
        if self.restartable:
            await self._start_worker()
        self._number = 0
        self._noticed = now()
        rows: list[StreamRow] = []
        while len(rows) < count:
            reading = await self.fetch(ReadRows(start=len(rows), count=count - len(rows), first=True))
            if reading.missing:
                raise StreamFailedError(self.stream, Failure(kind="died", what="lost its process"), len(rows))
            rows += reading.rows
            if reading.ended:
                break
            self.show_progress(f"Read {len(rows):,} first rows of {self.stream.name}, of up to {count:,}.")
        return rows

    async def fetch(self, request: ReadRows) -> Reading:
        """Return the stream's answer, which may have fewer rows than were asked for. Raises StreamFailedError."""
        deadlines = self._config.deadlines
        seconds = (deadlines.reward if self._number else deadlines.startup) + ANSWER_SECONDS
        what = f"rows of {self.stream.name}, from row {self._number + 1} on"
        answer = await (self._ask_worker if self.restartable else self._ask_caller)(request, what, seconds)
        if isinstance(answer, Failure):
            raise StreamFailedError(self.stream, answer, self._number)
        self._number = answer.number
        if answer.failure:
            raise StreamFailedError(self.stream, answer.failure, answer.number)
        return answer

    def show_progress(self, text: str) -> None:
        if now() - self._noticed > _NOTICE_SECONDS:
            self._noticed = now()
            self._reporter.notice(text)

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()
            self._pool = None

    async def _start_worker(self) -> None:
        """Replace the worker, since a stream may depend on the state of its module. Raises InputError."""
        await self.close()
        config, function = self._config, self.stream.function
        if function.file and not function.file.is_file():
            raise InputError(f"There is no file {function.file}, in which to find {function.name}.")
        memory_gb = config.user_code.memory_gb
        launch = Launch(
            role="user-code",
            label="data",
            module="headway.workers.worker",
            patience=config.patience,
            folder=self._reporter.folder,
            memory_limit=memory_gb * 2**30 if memory_gb else machine.memory_bytes() / 4,
        )
        setup = Setup({self.stream.name: StreamSpec(function)}, self._search_path)
        self._pool = Pool(launch, setup, 1, self._reporter, user_files=self._user_files)
        await self._pool.start()

    async def _ask_worker(self, request: ReadRows, what: str, seconds: float) -> Reading | Failure:
        if self._pool is None:  # a restart was interrupted
            return Reading(rows=[], position=0, number=0, missing=True)
        answers: list[Any] = await self._pool.map([StreamCall(self.stream.name, request)], what=what, seconds=seconds)
        answer: Reading | Failure = answers[0]
        return answer

    async def _ask_caller(self, request: ReadRows, what: str, seconds: float) -> Reading | Failure:
        question = ReadHeldRows(str(self.stream.key), request, seconds)
        longer = seconds + self._config.deadlines.stall  # the caller's own deadline comes with a stack
        try:
            answer: Reading | Failure = pickle.loads(
                await self._caller.ask(question, what=what, whom="your own process", seconds=longer)
            )
        except OverdueError:
            return Failure(kind="overdue", what=f"kept your process from answering for {longer:.1f} s")
        return answer
