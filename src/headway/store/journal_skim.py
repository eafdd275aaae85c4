"""Read a little of a journal's file. Most of a file is tokens and log-probs, which a search need not decode."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from headway.store import journal_rows
from headway.store.pictures import PictureStore
from headway.types import Group, Message, Parts

_TEXT_FIELDS = ("text", "messages", "redacted", "thought", "answer")


class Outline(NamedTuple):
    """An episode's place in its step, and how it fared."""

    group: int
    number: int  # within its group
    reward: float | None
    failure: str | None


def outlines(path: Path) -> list[Outline]:
    """Return the outline of each episode in a file. Raises one of `journal.DAMAGE` if it cannot be read."""
    return [
        Outline(row["group"], number, episode["reward"], episode["failure"])
        for row in _rows(path, ("reward", "failure"))
        for number, episode in enumerate(row["episodes"])
    ]


def transcripts(path: Path) -> list[list[Message]]:
    """Return each episode's messages after the prompt, without the run's secrets, in the order of `outlines`."""
    return [_messages(episode) for row in _rows(path, _TEXT_FIELDS) for episode in row["episodes"]]


def shown_group(path: Path, number: int) -> Group | None:
    """Return one group for display, or None if the file does not have it."""
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        table = file.read(use_threads=False)
    numbers = table["group"].to_pylist()
    if number not in numbers:
        return None
    row = table.slice(numbers.index(number), 1).to_pylist()[0]
    return journal_rows.shown_group(row, PictureStore(path.parent / "pictures").read)


def _rows(path: Path, fields: Collection[str]) -> list[dict[str, Any]]:
    """Return each group's number and these fields of its episodes. A file of format 1 lacks some."""
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        columns = [column.path.split(".") for column in file.schema]  # as in episodes.list.element.reward
        wanted = [".".join(names) for names in columns if names[0] == "episodes" and names[3] in fields]
        rows: list[dict[str, Any]] = file.read(["group", *wanted], use_threads=False).to_pylist()
    return rows


def _messages(episode: dict[str, Any]) -> list[Message]:
    if stored := episode.get("redacted") or episode["messages"]:
        return list(json.loads(stored))
    parts = {} if episode.get("thought") is None else Parts(episode["thought"], episode["answer"]).fields
    return [{"role": "assistant", "content": episode["text"], **parts}]
