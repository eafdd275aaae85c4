"""What `rescore` is asked to score."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Which episodes to score again. By default, all that were sampled for training."""

    steps: range | None = None
    group: int | None = None
    row: int | None = None
    held_out: bool = False
    incident: str | None = None  # instead of the journal: the input that this incident kept

    def takes(self, group: int, row: int) -> bool:
        return self.group in (None, group) and self.row in (None, row)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rescoring:
    """The details of a `rescore` command. The command's own settings are those to score with."""

    run: Path
    selection: Selection
    stored: Mapping[str, Any]  # the run's own settings
    data: Any = None  # where the user says that the episodes' data is
    kept: Mapping[str, float]  # the weights of the rewards that cannot be run again, by name
