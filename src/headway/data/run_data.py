"""Find a run's data again, for the columns that its journal lacks, and make sure that it is the same data."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.config import settings as schema
from headway.data import messages
from headway.data.pictures import Urls
from headway.data.rows import HeldOutRule, Rows
from headway.errors import InputError
from headway.types import Prompt, Task


class MissingDataError(InputError):
    """The run's data is not at hand, or is no longer what it was."""


class RunData:
    """The rows that a run trained on, or those that it held out. They are read only if they are needed."""

    def __init__(
        self, run: Path, settings: Mapping[str, Any], record: Mapping[str, Any], given: Any, *, held_out: bool
    ) -> None:
        """`settings` and `record` are the run's config.toml and run.json. `given` is the data's new place."""
        self._run = run
        self._settings = settings
        self._record = record
        self._held_out = held_out
        self._share = settings.get("eval", {}).get("share")
        self._setting = "eval.data" if held_out and not self._share else "data"
        self.given = given
        self.was_read = False

    @property
    def rows(self) -> Rows:
        """The rows, numbered as in the journal. Raises MissingDataError."""
        self.was_read = True
        if isinstance(self._found, str):
            raise MissingDataError(self._found)
        return self._found

    def restore(self, task: Task) -> Task:
        """Return a task from the journal with its row's columns as the rewards got them. Raises MissingDataError."""
        rows = self.rows
        if task.row < len(rows):
            columns = rows[task.row]
            prompt = columns[self._settings["prompt_column"]]
            columns.pop("prompt", None)
            exact = [name for name in task.columns if name not in task.inexact_columns]
            same_columns = all(repr(columns.get(name)) == repr(task.columns[name]) for name in exact)
            if same_columns and _words(prompt) == _words(task.prompt):
                return replace(task, columns=columns, inexact_columns=())
        raise MissingDataError(f"Row {task.row} of {rows.name} is not the row that the run had there.")

    @functools.cached_property
    def _found(self) -> Rows | str:
        """The rows, or why there are none."""
        try:
            return self._read()
        except InputError as error:
            return str(error)

    def _read(self) -> Rows:
        settings = self._settings
        data = self._stored() if self.given is None else self.given
        config = schema.validate(schema.overlay({"model": "-", "rewards": ["length"]}, {"data": data}))
        rows = Rows(
            config.data,
            settings["prompt_column"],
            self._setting,
            settings.get("data_dialect", "plain"),
            encoding=settings.get("data_encoding"),
            urls=Urls(settings.get("images", {}).get("urls", False), settings["deadlines"]["stall"]),
        )
        about_data = self._record.get("data", {})
        identity = self._record.get("identity", {}).get(self._setting)  # there is none if the run gave up at step 1
        if identity and rows.digest not in (identity.partition(" ")[0], about_data.get("edited_from")):
            raise InputError(f"{rows.name} is not the {self._setting} of {self._run}: its rows are not the same.")
        if not self._share:
            return rows
        rule = HeldOutRule(**about_data["held_out"]) if about_data.get("held_out") else None
        trained, held_out = rows.split(self._share, rule)
        return held_out if self._held_out else trained

    def _stored(self) -> Any:
        """Return the data that the run's settings name."""
        table = self._settings if self._setting == "data" else self._settings.get("eval", {})
        stored = table.get("data")
        if stored is None:
            raise InputError(f"The run's settings have no {self._setting}.")
        if isinstance(stored, dict):
            return {self._followed(name): weight for name, weight in stored.items()}
        if stored.startswith("<"):
            raise InputError(f"The run's {self._setting} was passed from Python, so it is not on disk.")
        return self._followed(stored)

    def _followed(self, name: str) -> str:
        """Return a file's path, or its new path if it has moved together with the run folder."""
        moved = os.path.normpath(self._run / os.path.relpath(name, self._settings["out"]))
        return moved if os.path.exists(moved) and not (os.path.isabs(name) and os.path.exists(name)) else name


def _words(prompt: Prompt) -> object:
    """Return what a prompt says, without the system message that `system_prompt` may have added."""
    text = messages.as_text(prompt)
    return text if isinstance(text, str) else [m.get("content") for m in text if m["role"] != "system"]
