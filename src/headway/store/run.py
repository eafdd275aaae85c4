"""A run as a reader sees it, finished or not."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from headway.errors import InputError
from headway.store import metrics, status
from headway.store.folder import RunFolder
from headway.utils.text import summarize

if TYPE_CHECKING:
    from headway.types import Episode


class Run:
    """Get one from `headway.train` or `headway.open_run`."""

    def __init__(self, path: str | Path) -> None:
        self._folder = RunFolder.existing(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def final(self) -> Path:
        """The folder of the finished result, as PEFT or transformers loads it."""
        return self._folder.final.path

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return metrics.last_step(self.path)

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, as resolved."""
        return self._folder.settings()

    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of metrics.jsonl."""
        return list(metrics.read(self.path))

    def status(self) -> dict[str, Any]:
        """Return what `headway status --json` prints."""
        return status.read(self.path)

    def episodes(self, step: int, *, held_out: bool = False) -> list[Episode]:
        """Return the episodes of a step, or of the evaluation after it. Raises InputError if they are not kept."""
        from headway.store.journal import Journal

        journal = Journal(self.path)
        if step not in (kept := journal.steps(held_out)):
            has = f"It has steps {kept[0]} to {kept[-1]}" if kept else "It has none"
            raise InputError(f"{self.path} has no {'held-out ' * held_out}episodes of step {step}. {has}.")
        try:
            groups = journal.groups(step, held_out)
        except (OSError, ValueError) as error:
            raise InputError(f"{journal.path(step, held_out)} is damaged: {summarize(error)}") from None
        return [episode for number, group in enumerate(groups) for episode in group.episodes(number)]
