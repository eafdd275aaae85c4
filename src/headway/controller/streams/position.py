"""Keep a stream at the run's place in it: through a resume, and through the loss of its worker."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from headway.config.config import Config
from headway.controller.streams.client import StreamClient, StreamFailedError
from headway.data.stream_reader import StreamRow
from headway.data.stream_request import ReadRows
from headway.data.stream_rows import StreamRows
from headway.errors import InputError
from headway.events import Incident
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload, pause
from headway.store import files
from headway.store.journal import DAMAGE, Journal
from headway.types import Prompt
from headway.utils.progress import tick

FIRST_ROWS = 64  # read at the start: they give the columns, and tell whether the stream is the same as before
_RECORD = "stream.json"
_STEPS_COMPARED = 16
_PROMPTS_COMPARED = 4  # of each of those steps
_LONGEST_PAUSE = 30.0  # before a restart, in seconds
_CHANGED = "stream-changed"
_FROM_ITS_START = (
    "Any further step takes its rows from the first that it gives now, so rows that were trained on may come again, "
    "and rows that had been read and not trained on may not. No finished step is lost."
)
_TO_RESUME_EXACTLY = "To resume exactly, give a function that yields the same rows each time: seed what is random."


def hashes_of(rows: Sequence[StreamRow]) -> list[str]:
    """Return a hash of each row's content."""
    texts = (json.dumps(row.row, sort_keys=True, default=str) for row in rows)
    return [hashlib.blake2b(text.encode(), digest_size=6).hexdigest() for text in texts]


class StreamPosition:
    """Gives the rows at a place in the run's order, and restarts a stream that fails.

    A stream that begins as it did before is skipped ahead. Any other is read from its start, since skipping would
    throw away rows that may never come again. stream.json records its first rows, and the place at which they came.
    """

    def __init__(
        self,
        client: StreamClient,
        first_rows: Sequence[StreamRow],
        config: Config,
        options: Mapping[str, Any],
        reporter: Reporter,
    ) -> None:
        """`options` are the arguments of `Rows`."""
        self._client = client
        self._name = client.stream.name
        self._config = config
        self._options = options
        self._reporter = reporter
        self._first = hashes_of(first_rows)  # as the stream gives them now
        self._recorded = self._first  # as it gave them before
        self._origin = 0  # the place in the run's order of the stream's first row
        self.changes = 0  # times that a place has come to mean another row
        self._caught_up = False
        self._must_restart = False
        self._restarts = 0  # since it last gave a row to train on

    async def continues(self, parent: Path) -> bool:
        """Take over a parent run's place in the stream, and return True, if this begins as the parent's did."""
        await self._read_record(parent)
        if not (same := self._begins_as_before()):
            self._recorded, self._origin = self._first, 0
        return same

    async def _read_record(self, run: Path) -> None:
        stall = self._config.deadlines.stall
        record = await offload(lambda: files.read_json(run / _RECORD), what=_RECORD, seconds=stall) or {}
        self._recorded = record.get("first_rows", self._first)
        self._origin = record.get("origin", 0)

    async def recall(self, run: Path) -> None:
        """Read how the stream began earlier in this run, and warn if it now begins otherwise."""
        await self._read_record(run)
        if not self._begins_as_before():
            self._reporter.warn_once(_CHANGED, f"{self._other_beginning} {_FROM_ITS_START} {_TO_RESUME_EXACTLY}")
        elif self._first != self._recorded:
            text = f"Some of the first rows of {self._name} have changed. It is taken for the same stream, corrected."
            self._reporter.warn_once("stream-corrected", text)

    async def rows(self, place: int, count: int, *, keep_from: int) -> list[StreamRow]:
        """Return up to `count` rows from this place on, or none if the stream has run dry. Raises GaveUpError.

        keep_from: the earliest place that may be asked for again.
        """
        while True:
            try:
                if not self._caught_up:
                    await self._catch_up(place)
                start = place - self._origin
                reading = await self._client.fetch(
                    ReadRows(start=start, count=count, keep_from=keep_from - self._origin)
                )
            except StreamFailedError as error:
                await self._allow_restart(error)
                continue
            if reading.missing and self._client.restartable:  # its worker was replaced, or the run has gone back
                self._caught_up, self._must_restart = False, True
            elif reading.missing:
                await self._go_on_without_rewinding(place, reading.position)
            elif reading.rows or reading.ended:
                self._restarts = 0
                return reading.rows

    async def _allow_restart(self, error: StreamFailedError) -> None:
        """Report the failure, or raise GaveUpError if the stream cannot be restarted again."""
        limit = self._config.recovery.restarts
        self._restarts += 1
        if not self._client.restartable:
            action = "Gave up, since a stream in your own process cannot be restarted. No finished step is lost."
            raise await self._reporter.giving_up(error.incident("gave-up-stream", action))
        if self._restarts > limit:
            action = f"Gave up after {limit} restarts in a row (recovery.restarts). No finished step is lost."
            raise await self._reporter.giving_up(error.incident("gave-up-stream", action))
        self._caught_up, self._must_restart = False, True
        action = f"Restarting it ({self._restarts} of {limit})."
        await self._reporter.incident(error.incident(f"stream-{error.failure.kind}", action), every_time=True)
        if error.failure.remote:  # its server may need a moment
            await pause(min(2.0**self._restarts, _LONGEST_PAUSE))

    async def _catch_up(self, place: int) -> None:
        """Bring a stream that has just been started to this place."""
        if self._must_restart:
            self._first = hashes_of(await self._client.first_rows(FIRST_ROWS))
        self._must_restart = self._client.restartable  # should this be interrupted
        if not self._begins_as_before():
            self._origin = place
            await self._report_change(self._other_beginning, _FROM_ITS_START)
        elif place < self._origin:
            self._origin = place
            await self._report_change(f"The run has gone back to before {self._name} last changed.", _FROM_ITS_START)
        await self._write_record()
        if place > self._origin:
            await self._skip_to(place)
        self._caught_up = True

    def _begins_as_before(self) -> bool:
        """Return whether most of the first rows are as they were. A few may have been corrected."""
        same = sum(now == before for now, before in zip(self._first, self._recorded, strict=False))
        return 2 * same > min(len(self._first), len(self._recorded))

    @property
    def _other_beginning(self) -> str:
        return f"The first rows of {self._name} are not those that it gave before, so it cannot be skipped ahead."

    async def _skip_to(self, place: int) -> None:
        """Pass over the rows that the run has had, and compare some of them with the journal."""
        stall = self._config.deadlines.stall
        total = place - self._origin
        self._reporter.notice(f"Skipping ahead to where the run was in {self._name}, after {total:,} rows.")
        expected = await offload(lambda: self._journalled(place), what="the journal", seconds=stall)
        for position, prompt in sorted(expected.items()):
            rows = await self._skip_and_read(position, 1, total)
            if rows and not await offload(partial(self._has, rows, prompt), what="a row's check", seconds=stall):
                await self._report_change(
                    f"Row {rows[0].number + 1} of {self._name} is not the row that the run was trained on there.",
                    f"Going on after its first {total:,} rows all the same, so some rows may be repeated or left out. "
                    "No finished step is lost.",
                )
                break
        await self._skip_and_read(total, 0, total)

    async def _skip_and_read(self, position: int, count: int, total: int) -> list[StreamRow]:
        while True:
            reading = await self._client.fetch(ReadRows(start=position, count=count, keep_from=position, skip=True))
            if reading.ended or reading.missing or reading.position >= position + count:
                return reading.rows
            self._client.show_progress(f"Skipped {reading.position:,} of {total:,} rows of {self._name}.")

    def _journalled(self, place: int) -> dict[int, Prompt]:
        """Return some of the prompts that were drawn before this place, by their position in the stream."""
        journal = Journal(self._config.out)
        steps = journal.steps()
        prompts = {}
        for step in steps[:: -(len(steps) // _STEPS_COMPARED + 1)]:  # from the newest, so that it is among them
            tick()
            with contextlib.suppress(*DAMAGE):
                for group in journal.groups(step)[-_PROMPTS_COMPARED:]:
                    after = group.task.place or 0  # the place that follows its row
                    if self._origin < after <= place:
                        prompts[after - 1 - self._origin] = group.task.shown
        return prompts

    def _has(self, rows: Sequence[StreamRow], prompt: Prompt) -> bool:
        try:
            return StreamRows(self._client.stream, rows, self._options).holds([prompt])[0]
        except InputError:
            return False

    async def _go_on_without_rewinding(self, place: int, position: int) -> None:
        self._origin = place - position
        await self._report_change(
            f"The run has gone back to rows of {self._name} that are no longer kept, and it cannot be rewound.",
            "Going on with its next row, so the rows in between are not trained on.",
        )
        await self._write_record()

    async def _report_change(self, summary: str, action: str) -> None:
        self.changes += 1
        incident = Incident(kind=_CHANGED, summary=summary, action=action, advice=_TO_RESUME_EXACTLY)
        await self._reporter.incident(incident, every_time=self._restarts > 0 or self._caught_up)

    async def _write_record(self) -> None:
        self._recorded = self._first
        data = files.json_bytes({"origin": self._origin, "first_rows": self._first})
        path = self._config.out / _RECORD
        await offload(lambda: files.replace_file(path, data), what=_RECORD, seconds=self._config.deadlines.stall)
