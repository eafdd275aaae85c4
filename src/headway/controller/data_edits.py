"""Let a run go on after rows were corrected, added or removed, but not with other data altogether."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from headway.data.loader import EpochLayout
from headway.data.rows import HeldOutRule, Rows
from headway.store.journal import Journal
from headway.types import Prompt

_STEPS_COMPARED = 32


@dataclass(frozen=True, slots=True, kw_only=True)
class DataRecord:
    """What run.json keeps about the data, beside its identity."""

    digest: str  # of all its rows, the held-out share included
    rows: int | None = None  # that are trained on; None for a stream, and in a folder from before this was recorded
    layout: EpochLayout | None = None  # None until the data is edited
    held_out: HeldOutRule | None = None
    edited_from: str | None = None  # the digest that this command found in run.json, if it accepted an edit

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> DataRecord:
        """Read it from the whole of run.json."""
        stored = record.get("data", {})
        return cls(
            digest=record["identity"]["data"].partition(" ")[0],
            rows=stored.get("rows"),
            layout=EpochLayout(**stored["layout"]) if stored.get("layout") else None,
            held_out=HeldOutRule(**stored["held_out"]) if stored.get("held_out") else None,
        )

    def stored(self) -> dict[str, Any]:
        return asdict(self)


def accept_edit(before: DataRecord, now: DataRecord, rows: Rows, run: Path) -> DataRecord:
    """Return `now` marked as an edit of `before`, if the rows hold at least half of the prompts trained on so far.

    The journal is the evidence, so this works for any run folder, with or without its cache.
    """
    journal = Journal(run)
    steps = journal.steps()
    prompts: list[Prompt] = []
    stride = len(steps) // _STEPS_COMPARED + 1
    for step in steps[::stride]:
        with contextlib.suppress(OSError, ValueError):  # a damaged step is reported if it has to be replayed
            prompts += [group.task.shown for group in journal.groups(step)]
    if not prompts or 2 * sum(rows.holds(prompts)) < len(prompts):
        return now
    drawn = 0
    for step in reversed(steps):  # the newest step that can be read says where the run is in its data
        if batch := journal.replay(step):
            drawn = batch.metadata.position.drawn
            break
    layout = (before.layout or EpochLayout()).edited(drawn, before.rows or len(rows))
    return replace(now, layout=layout, edited_from=before.digest)


def describe_edit(before: DataRecord, now: DataRecord) -> list[str]:
    """Say what an accepted edit changes, or nothing if there was none."""
    if not now.edited_from:
        return []
    had = f", and had {before.rows}" if before.rows else ""
    changes = [f"the data has changed (it has {now.rows} rows to train on{had})"]
    if now.held_out and not before.held_out:
        changes.append("the held-out share is drawn again, so it may include a few prompts that were trained on")
    return changes
