"""Draw prompts from the rows.

Their order is a pure function of the seed and a position, so that a resumed run takes the same prompts.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headway.data.renderer import Renderer, UnusablePromptError
from headway.data.rows import Rows
from headway.errors import GaveUpError, InputError
from headway.events import Incident
from headway.runtime.waiting import offload
from headway.types import DataCursor, Group, Task

STRIKES = 4  # failed episodes in a row, with no success in their groups, after which a prompt is set aside


@dataclass(frozen=True, slots=True, kw_only=True)
class EpochLayout:
    """Maps a place in the run's order to a row, also when the data has been edited during the run.

    The fields describe the epoch in which the data was last edited. It keeps its order, and added rows come at its end.
    """

    epoch: int = 0
    start: int = 0  # the place in the run's order at which it began
    ends: Sequence[int] = ()  # its length before each of its edits
    edited_at: int | None = None  # the place that the run had reached

    def locate(self, place: int, rows: int) -> tuple[int, int]:
        """Return the epoch that holds a place in the run's order, and the offset in it."""
        length = max([rows, *self.ends])
        if place < self.start:  # only if a damaged journal sends the run back
            return min(place // rows, self.epoch - 1), place % rows
        if place < self.start + length:
            return self.epoch, place - self.start
        later, offset = divmod(place - self.start - length, rows)
        return self.epoch + 1 + later, offset

    def row(self, place: int, rows: int, seed: int | None) -> int | None:
        """Return the row at a place, or None if it has been removed. With no seed, rows are not shuffled."""
        epoch, offset = self.locate(place, rows)
        ends = self.ends if epoch == self.epoch else ()
        if seed is None:
            row = offset
        else:
            # The rows that each edit added are shuffled among themselves.
            first = max((end for end in ends if end <= offset), default=0)
            last = min((end for end in ends if end > offset), default=rows)
            shuffled = _order(seed, epoch, last - first)
            row = first + int(shuffled[offset - first])
        return row if row < rows else None

    def edited(self, drawn: int, rows_before: int) -> EpochLayout:
        """Return the layout after an edit. An epoch that has just ended goes on, so that new rows come next."""
        place = max(drawn - 1, 0)
        epoch, offset = self.locate(place, rows_before)
        ends = self.ends if epoch == self.epoch else ()
        length = max([rows_before, *ends])
        return EpochLayout(epoch=epoch, start=place - offset, ends=[*ends, length], edited_at=drawn)


class PromptLoader:
    """Draws tokenized prompts in the run's order, skipping rows that are too long, unusable or set aside."""

    def __init__(self, rows: Rows, renderer: Renderer, seed: int | None, layout: EpochLayout | None = None) -> None:
        """With no seed, the rows are drawn in their own order."""
        self.rows = rows
        self._renderer = renderer
        self._seed = seed
        self._layout = layout or EpochLayout()
        self.first_skipped: int | None = None  # the first row found too long
        self._unusable: dict[int, str] = {}  # why each row that was skipped cannot be used
        self._reported = 0  # how many of those have had an incident

    def draw(
        self, position: DataCursor, count: int, *, strict: bool = False
    ) -> tuple[list[tuple[int, Task]], DataCursor]:
        """Return the next usable tasks, each with its place in the whole run's order, and the position after them.

        A row that cannot be tokenized is skipped, or with `strict` raises InputError.
        """
        if position.drawn == self._layout.edited_at:  # rows that were set aside may have been corrected, or have moved
            position = replace(position, strikes={})
        tasks: list[tuple[int, Task]] = []
        place = position.drawn
        skipped_in_a_row = 0
        while len(tasks) < count:
            row = self._layout.row(place, len(self.rows), self._seed)
            place += 1
            if row is None:
                continue
            set_aside = position.strikes.get(str(row), 0) >= STRIKES
            task = None if set_aside else self._task_if_usable(row, strict)
            if task:
                tasks.append((place, replace(task, place=place)))
                skipped_in_a_row = 0
            else:
                skipped_in_a_row += 1
                if skipped_in_a_row > 2 * len(self.rows):
                    raise self._nothing_usable(position)
        return tasks, replace(position, drawn=place)

    async def draw_for_step(
        self, position: DataCursor, count: int, seconds: float, *, keep_from: int
    ) -> tuple[list[tuple[int, Task]], DataCursor]:
        """Do what `draw` does, in a thread that may make no progress for at most `seconds`.

        The rows before `keep_from` are in the journal, so a stream need not keep them.
        """
        return await offload(lambda: self.draw(position, count), what="the next prompts", seconds=seconds)

    def _nothing_usable(self, position: DataCursor) -> Exception:
        """Return the error for data in which every row is skipped."""
        if position.strikes:
            return GaveUpError("Every prompt has been set aside or is too long. Fix the reward, and resume.")
        if self._unusable:
            return InputError(next(iter(self._unusable.values())))
        return self.all_too_long()

    def new_incidents(self) -> list[Incident]:
        """Return an incident for each row that has been found unusable since the last call."""
        reasons = list(self._unusable.values())[self._reported :]
        self._reported += len(reasons)
        advice = "Correct that row. The run can be stopped and resumed with the corrected file."
        return [
            Incident(kind="row-skipped", summary=why, action="That row is skipped.", advice=advice) for why in reasons
        ]

    def _task_if_usable(self, row: int, strict: bool) -> Task | None:
        try:
            return self.task(row)
        except UnusablePromptError as error:
            if strict:
                raise
            self._unusable[row] = str(error)
            return None

    def task(self, row: int) -> Task | None:
        """Return a row as a task, or None if it is skipped for being too long."""
        task = self._renderer.task(self.rows, row)
        if task is None and self.first_skipped is None:
            self.first_skipped = row
        return task

    def first(self, limit: int | None) -> list[Task]:
        """Return the usable tasks among the first rows, in the data's own order."""
        count = min(len(self.rows), limit or len(self.rows))
        rendered = [self.task(row) for row in range(count)]
        tasks = [task for task in rendered if task]
        if not tasks:
            raise self.all_too_long()
        return tasks

    def all_too_long(self) -> InputError:
        return InputError(
            f"Every prompt in {self.rows.name} is over the limit of {self._renderer.limit} tokens. "
            'Raise max_prompt_tokens, or set long_prompts = "truncate".'
        )


def strike(position: DataCursor, groups: Sequence[Group]) -> DataCursor:
    """Count wholly failed groups against their prompts. One success clears a prompt's record."""
    strikes = dict(position.strikes)
    for group in groups:
        earlier = strikes.pop(str(group.task.row), 0)
        if group.failed == len(group.scores) and not any(score.remote for score in group.scores):
            strikes[str(group.task.row)] = earlier + group.failed
    return replace(position, strikes=strikes)


def seed_of(*parts: int) -> int:
    """Derive a 64-bit seed from some integers, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    """Return an epoch's permutation of `count` rows.

    It sorts raw random bits, since numpy keeps that stream, unlike its shuffles, the same from one version to the next.
    """
    return np.argsort(np.random.PCG64(seed_of(seed, epoch)).random_raw(count), kind="stable")
