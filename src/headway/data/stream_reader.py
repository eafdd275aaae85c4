"""Read the user's stream, in the process where it lives: a user-code worker, or the caller."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from headway.config import reasoning_gym
from headway.config.functions import Function
from headway.config.python_rows import plain_row, records_of
from headway.data import reasoning_gym_rows
from headway.data.stream_request import ReadRows
from headway.errors import InputError
from headway.types import Failure
from headway.utils import pickling, user_files
from headway.utils.text import summarize
from headway.workers.calls import Functions, LoadedFunction, Signature, Spec, WorkerCall
from headway.workers.failures import failure_of

ANSWER_SECONDS = 0.5  # after which no further row is begun, so that a deadline times one row and not many
_END = object()


@dataclass(frozen=True, slots=True)
class StreamRow:
    """A row as plain data, or why it could not be made so."""

    number: int  # in its pass over the stream, from 0
    row: object = None
    problem: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """The answer to `ReadRows`. With fewer rows than were asked for and no other reason, ask again."""

    rows: list[StreamRow]
    position: int  # rows read so far, over all passes
    number: int  # of the next row in its pass
    ended: bool = False  # whether the rest will never come
    missing: bool = False  # whether the first row wanted is no longer kept, or lies ahead and may not be skipped to
    failure: Failure | None = None


class StreamReader:
    """Reads a stream pass after pass, until a pass gives no row. It keeps only the rows that may be asked for again."""

    def __init__(self, source: Any) -> None:
        """`source` is an iterable, or a function that returns one. Neither is touched before a row is asked for."""
        self._source = source
        self._iterator: Iterator[object] | None = None
        self._position = 0
        self._number = 0
        self._first_pass: int | None = None  # its length, once it has ended
        self._dry = False
        self._failure: Failure | None = None
        self._kept: dict[int, StreamRow] = {}  # by position
        self._kept_for_good = 0  # that many first rows

    def read(self, request: ReadRows) -> Reading:
        start, stop = request.start, request.start + request.count
        if request.first:
            self._kept_for_good = max(self._kept_for_good, stop)
        self._kept = {at: row for at, row in self._kept.items() if not self._kept_for_good <= at < request.keep_from}
        gone = start < self._position and start not in self._kept
        if gone or (start > self._position and not request.skip):
            return Reading(rows=[], position=self._position, number=self._number, missing=True)

        time_up = time.monotonic() + ANSWER_SECONDS
        while self._position < stop and not (self._ended(request) or self._failure) and time.monotonic() < time_up:
            try:
                self._advance(keep=self._position >= start)
            except BaseException as error:  # SystemExit is the user's code failing too
                self._failure = failure_of(error, None)
            if self._number <= 1:  # the first row of a pass has a longer deadline, and so a request to itself
                break

        reached = self._first_pass if request.first and self._first_pass is not None else self._position
        rows = [self._kept[at] for at in itertools.takewhile(self._kept.__contains__, range(start, min(stop, reached)))]
        ended = reached < stop and self._ended(request)
        failure = self._failure if reached < stop and not ended else None
        return Reading(rows=rows, position=self._position, number=self._number, ended=ended, failure=failure)

    def _ended(self, request: ReadRows) -> bool:
        return self._dry or (request.first and self._first_pass is not None)

    def _advance(self, *, keep: bool) -> None:
        """Read one row, or the end of a pass."""
        if self._iterator is None:
            self._iterator = _opened(self._source)
        row = next(self._iterator, _END)
        if row is _END:
            self._dry = self._number == 0
            if self._first_pass is None:
                self._first_pass = self._number
            self._iterator = None
            self._number = 0
            return
        if keep:
            try:
                self._kept[self._position] = StreamRow(self._number, plain_row(row, "this row"))
            except ValueError as error:
                self._kept[self._position] = StreamRow(self._number, problem=str(error))
        self._position += 1
        self._number += 1


def _opened(source: Any) -> Iterator[object]:
    rows = source if isinstance(source, Iterable) else source()
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"gave a value of type {type(rows).__name__}, where rows were expected. Yield each row")
    records: Iterable[object] = records_of(rows)
    return iter(records)


@dataclass(frozen=True, slots=True)
class StreamSpec(Spec):
    """How a worker gets a stream. What it loads is the `read` of a new StreamReader."""

    function: Function

    def load(self, name: str) -> LoadedFunction:
        return LoadedFunction(StreamReader(self._source()).read, Signature(required=[], accepted=None))

    def _source(self) -> object:
        function = self.function
        if function.spec.startswith(reasoning_gym.PREFIX):
            return functools.partial(reasoning_gym_rows.rows, function.spec)
        if function.pickled is not None:
            user_files.watch_imports()
            try:
                return pickling.load_function(function.pickled)
            except Exception as error:
                raise InputError(
                    f"The stream {function.name} could not be loaded in another process: {summarize(error)}. "
                    'Put it in a file, and give "file.py:name".'
                ) from None
        module: Any = function.import_module()
        named = functools.reduce(lambda owner, part: getattr(owner, part, None), function.name.split("."), module)
        return named if isinstance(named, Iterable) else function.load()


@dataclass(frozen=True, slots=True)
class StreamCall(WorkerCall):
    """Carries a request for rows to a worker."""

    name: str
    request: ReadRows

    def run(self, functions: Functions) -> object:
        return functions[self.name].call(self.request)
