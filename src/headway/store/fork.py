"""fork.json: the run and step that a forked run started from."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from headway.store import files

NAME = "fork.json"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a fork began. Its own metrics and journal start at `step`."""

    run: Path
    step: int


def origin_of(folder: Path) -> Origin | None:
    """Return where the run in this folder was forked, or None if it was not or its fork.json is damaged."""
    record = files.read_json(folder / NAME) or {}
    run, step = record.get("run"), record.get("step")
    if isinstance(run, str) and run and type(step) is int and step >= 0:
        return Origin(Path(run), step)
    return None
