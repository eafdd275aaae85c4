"""Read many of a journal's steps, one at a time, and account for those that are not whole. The run may be live."""

from __future__ import annotations

import functools
import json
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from headway.errors import InputError
from headway.picture import Picture
from headway.store import fork, journal_rows
from headway.store.journal import DAMAGE, Journal, read_table
from headway.store.pictures import PictureStore
from headway.types import Group
from headway.utils.progress import tick

_MOST_SPANS = 5  # in one message


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredStep:
    """What the journal still has of one step, or of the evaluation after it."""

    step: int
    groups: dict[int, Group]  # by their number in the step as it was sampled
    thinned: bool = False
    has_columns: bool = True  # format 1 kept neither the rows' other columns nor the thoughts
    max_new_tokens: int | None = None  # that it was sampled under, if that is known


class StoredSteps:
    """The chosen steps of a run. `gaps` says afterwards what was lacking."""

    def __init__(self, run: Path, wanted: Container[int] | None, *, held_out: bool) -> None:
        """Raises InputError if steps are wanted, and the run has none of them."""
        self._run = run
        self._journal = Journal(run)
        self._held_out = held_out
        self.pictures = PictureStore(run / "episodes" / "pictures")
        kept = self._journal.steps(held_out)
        self.steps = [step for step in kept if wanted is None or step in wanted]
        if wanted is not None and not self.steps:
            has = f"It has {spans(kept)}" if kept else "It has none"
            raise InputError(f"{run} has no {'held-out ' if held_out else ''}episodes of those steps. {has}.")

        origin = fork.origin_of(run)
        first = origin.step + 1 if origin else 1
        expected = range(first, kept[-1]) if kept and not held_out else ()
        self.from_start = self.steps[:1] == [first]
        self._missing = [step for step in sorted(set(expected) - set(kept)) if wanted is None or step in wanted]
        self._thinned: list[int] = []
        self._damaged: list[int] = []
        self._lost_pictures: list[int] = []

    def read(self, step: int, *, shown: bool = False) -> StoredStep | None:
        """Return a step, or None if it cannot be read.

        If it is only to be `shown`, its pictures are not loaded, and its messages hold none of the run's secrets.
        """
        tick()
        read_picture = functools.cache(_unread if shown else self.pictures.read)
        decode = journal_rows.shown_group if shown else journal_rows.group_of
        try:
            table = read_table(self._journal.path(step, self._held_out))
            footer = table.schema.metadata or {}
            groups = {
                row["group"]: decode(row, read_picture)
                for row in table.to_pylist()
                if shown or all(read_picture(key).data for key in row.get("pictures") or ())
            }
            max_new_tokens = json.loads(footer[b"plan"])["max_new_tokens"] if b"plan" in footer else None
        except FileNotFoundError:  # a live run has just deleted it
            self._missing.append(step)
            return None
        except DAMAGE:
            self._damaged.append(step)
            return None
        if b"thinned" in footer:
            self._thinned.append(step)
        if len(groups) < len(table):
            self._lost_pictures.append(step)
        return StoredStep(
            step=step,
            groups=groups,
            thinned=b"thinned" in footer,
            has_columns="columns" in table.column_names,
            max_new_tokens=max_new_tokens,
        )

    def gaps(self) -> list[str]:
        """Return a warning for each way in which the steps that were read are less than what was sampled."""
        problems = {
            "has only one group left of {}, which it thinned to stay under checkpoint.journal_gb": self._thinned,
            "no longer has {}": self._missing,
            "cannot be read at {}, since the file is damaged": self._damaged,
            "has lost pictures of {}, so the groups that held them are left out": self._lost_pictures,
        }
        return [f"The journal of {self._run} {text.format(spans(steps))}." for text, steps in problems.items() if steps]


def spans(steps: Sequence[int]) -> str:
    """Return some steps in words, such as "steps 1 to 4, 9"."""
    runs: list[list[int]] = []
    for step in sorted(steps):
        if runs and runs[-1][-1] == step - 1:
            runs[-1].append(step)
        else:
            runs.append([step])
    words = [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
    if len(words) > _MOST_SPANS:
        words = [*words[: _MOST_SPANS - 1], "…", words[-1]]
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(words)}"


def _unread(key: str) -> Picture:
    return Picture(key, b"")
