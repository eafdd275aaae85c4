"""Draw a step's prompts from a stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from headway.config.streams import Stream
from headway.content import PICTURE_COLUMNS
from headway.controller.streams.position import FIRST_ROWS, StreamPosition
from headway.data import picture_rows
from headway.data.loader import STRIKES, PromptLoader
from headway.data.renderer import Renderer, UnusablePromptError
from headway.data.rows import Rows
from headway.data.stream_reader import StreamRow
from headway.data.stream_rows import StreamRows
from headway.errors import GaveUpError, InputError
from headway.events import Incident
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.types import DataCursor, Task
from headway.utils.text import shorten

_MOST_SKIPPED = 1000  # in a row, before giving up
_MOST_STRUCK = 1000  # rows whose failures are remembered, so that an endless stream's cursor stays small
_MOST_REPORTED = 8  # unusable rows that get an incident each, in one draw


class RanDryError(Exception):
    """A stream has ended, and does not start again."""

    def __init__(self, name: str, place: int) -> None:
        super().__init__(name, place)
        self.name = name
        self.place = place  # of its last row

    def incident(self, step: int, rows_in_steps: int) -> Incident:
        """Describe it as the end of the run, at the first step that cannot be filled."""
        left_over = self.place - rows_in_steps
        last_rows = f"{left_over} rows" if left_over > 1 else "row"
        unused = f" Its last {last_rows} did not fill that step, and went untrained." if left_over else ""
        export = "`headway export` gives the model. " if step > 1 else ""
        return Incident(
            kind="gave-up-stream-dry",
            summary=f"At step {step}, {self.name} ran dry, and it does not start again.{unused}",
            action=f"The weights of step {step - 1} are saved." if step > 1 else "Nothing was trained.",
            advice=f"{export}To go on, run again with more rows, or give a function, which is called for each epoch.",
        )


class StreamLoader(PromptLoader):
    """A PromptLoader whose steps draw from a stream. Its `rows`, and so `draw`, hold only the stream's first rows.

    Each later row is checked by itself, so what becomes of it does not depend on where a run was resumed.
    """

    def __init__(
        self,
        first_rows: Rows,
        renderer: Renderer,
        stream: Stream,
        position: StreamPosition,
        options: Mapping[str, Any],
        reporter: Reporter,
    ) -> None:
        """`options` are the arguments of `Rows`."""
        super().__init__(first_rows, renderer, seed=None)
        self._stream = stream
        self._position = position
        self._options = options
        self._reporter = reporter
        self._unreported: list[str] = []  # why rows cannot be used
        self._new_column: str | None = None  # a warning about the first that the first rows lack

    async def draw_for_step(
        self, position: DataCursor, count: int, seconds: float, *, keep_from: int
    ) -> tuple[list[tuple[int, Task]], DataCursor]:
        """Return the stream's next usable tasks, and the position after them. Raises RanDryError, GaveUpError."""
        strikes = dict(list(position.strikes.items())[-_MOST_STRUCK:])
        tasks: list[tuple[int, Task]] = []
        place = last_used = position.drawn
        changes = self._position.changes
        while len(tasks) < count:
            rows = await self._position.rows(place, count - len(tasks), keep_from=keep_from)
            if not rows:
                raise RanDryError(self._stream.name, place)
            for task in await offload(partial(self._tasks, rows, strikes), what="the next prompts", seconds=seconds):
                place += 1
                if task:
                    tasks.append((place, replace(task, place=place)))
                    last_used = place
            if place - last_used >= _MOST_SKIPPED:
                raise self._too_many_skipped()
        if self._new_column:
            self._reporter.warn_once("stream-column", self._new_column)
        if self._position.changes > changes:  # the later places that a step had taken now hold new rows
            position = replace(position, ahead=[done for done in position.ahead if done <= position.drawn])
        return tasks, replace(position, drawn=place, strikes=strikes)

    def new_incidents(self) -> list[Incident]:
        reasons, self._unreported = self._unreported, []
        advice = "Correct the stream. The run can be stopped and resumed with the corrected code."
        return [
            Incident(kind="row-skipped", summary=why, action="That row is skipped.", advice=advice) for why in reasons
        ]

    def _tasks(self, rows: Sequence[StreamRow], strikes: Mapping[str, int]) -> list[Task | None]:
        return [None if strikes.get(str(row.number), 0) >= STRIKES else self._task_of(row) for row in rows]

    def _task_of(self, row: StreamRow) -> Task | None:
        """Return a row as a task with the columns of the first rows, or None if it is skipped."""
        try:
            checked = self._checked(row)
            task = self._renderer.task(checked, 0)
        except UnusablePromptError as error:
            if len(self._unreported) < _MOST_REPORTED:
                self._unreported.append(str(error))
            return None
        if task is None:
            if self.first_skipped is None:
                self.first_skipped = row.number
            return None
        new = [name for name in checked.columns if name not in self.rows.columns]
        if new and not self._new_column:
            self._new_column = (
                f'{checked.where(0)} has a column "{shorten(new[0], 80)}", which the first {FIRST_ROWS} rows lack, so '
                "the rewards do not get it. Give every row that column, with None where it has no value."
            )
        columns = {name: value for name, value in task.columns.items() if name not in new}
        return replace(task, row=row.number, columns=columns)

    def _checked(self, row: StreamRow) -> Rows:
        """Check a row by itself, and against the first rows. Raises UnusablePromptError."""
        try:
            checked = StreamRows(self._stream, [row], self._options)
        except InputError as error:
            raise UnusablePromptError(str(error)) from None
        first = self.rows
        new_picture_column = any(name in checked.columns and name not in first.columns for name in PICTURE_COLUMNS)
        if checked.first_with_pictures and (new_picture_column or not first.first_with_pictures):
            raise UnusablePromptError(
                f"{checked.where(0)} has a picture where the first {FIRST_ROWS} rows have none. Put one among those."
            )
        may_have_lost_one = first.first_with_pictures and not checked.first_with_pictures
        if may_have_lost_one and (why := picture_rows.why_incomplete(checked[0], self._options["prompt_column"])):
            raise UnusablePromptError(f"{checked.where(0)} {why}")
        checked.columns = first.columns | checked.columns
        return checked

    def _too_many_skipped(self) -> GaveUpError:
        why = (
            self._unreported[-1] if self._unreported else "They are too long, or set aside since their rewards failed."
        )
        return GaveUpError(f"None of {_MOST_SKIPPED} successive rows of {self._stream.name} could be used. {why}")
