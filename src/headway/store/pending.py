"""episodes/pending/: each scored group by itself, until a step has it. docs/journal.md describes the format.

These files only spare work after a restart. One that cannot be read is sampled again, so none is flushed to the disk.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from headway.picture import Picture
from headway.store import files, journal_rows
from headway.store.journal import DAMAGE
from headway.types import ScoredGroup

_NAME = re.compile(r"(\d+)(-rest)?\.arrow")
_CRC_BYTES = 4


class PendingGroups:
    """Writes and reads the files. `rest` selects the part of a group that was sampled after its screening."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "episodes" / "pending"

    def write(self, scored: ScoredGroup, step: int, key: str, *, rest: bool) -> None:
        """`key` stands for all that the group depends on, beside the weights."""
        table, pictures = journal_rows.table_of(step, [scored.group])
        footer: dict[str, str | bytes] = {picture.key: picture.data for picture in pictures}
        table = table.replace_schema_metadata(footer | {"key": key, "logged": json.dumps(scored.logged)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        data = sink.getvalue()
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(exist_ok=True)
        path = self._path(scored.group.task.place, rest)
        files.replace_file(path, zlib.crc32(data).to_bytes(_CRC_BYTES) + data, durable=False)

    def read(self, place: int | None, key: str, *, rest: bool) -> ScoredGroup | None:
        """Return the group at a place, or None if it is missing, damaged or was written under another key."""
        try:
            stored = self._path(place, rest).read_bytes()
            data = stored[_CRC_BYTES:]
            if zlib.crc32(data) != int.from_bytes(stored[:_CRC_BYTES]):
                return None
            table = pa.ipc.open_stream(data).read_all()
            footer = table.schema.metadata
            if footer[b"key"].decode() != key:
                return None
            group = journal_rows.group_of(table.to_pylist()[0], lambda name: Picture(name, footer[name.encode()]))
            return ScoredGroup(group, json.loads(footer[b"logged"]))
        except DAMAGE:
            return None

    def places(self) -> set[int]:
        return {int(found[1]) for found in self._names()}

    def remove(self, unneeded: Callable[[int], bool] = lambda place: True) -> None:
        """Delete the groups at these places."""
        for found in self._names():
            if unneeded(int(found[1])):
                (self._folder / found[0]).unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        """Leave no empty folder among the steps of a run that has ended."""
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _names(self) -> list[re.Match[str]]:
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        return [found for found in map(_NAME.fullmatch, names) if found]

    def _path(self, place: int | None, rest: bool) -> Path:
        return self._folder / f"{place}{'-rest' if rest else ''}.arrow"
