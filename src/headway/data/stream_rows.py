"""A stretch of a stream, checked and shaped as the rows of a file are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from headway.config.streams import Stream
from headway.data.rows import Rows
from headway.data.stream_reader import StreamRow
from headway.errors import InputError

_DIGEST = "stream:"


class StreamRows(Rows):
    """Rows that follow each other in a stream, named by their places in it."""

    def __init__(self, stream: Stream, rows: Sequence[StreamRow], options: Mapping[str, Any]) -> None:
        """`options` are arguments of `Rows`. Raises InputError, naming the first bad row."""
        self._stream = stream
        self._first = rows[0].number if rows else 0
        for index, row in enumerate(rows):
            if row.problem:
                raise InputError(f"{self.where(index)}: {row.problem}.")
        super().__init__([row.row for row in rows], **{**options, "setting": stream.name})

    def where(self, index: int) -> str:
        """Return a row's place in the stream, also if it lies beyond this stretch."""
        return f"{self._stream.name}, row {self._first + index + 1}"

    def _place(self, stored: int) -> str:
        return self.where(stored)

    def stand_for_the_stream(self) -> None:
        """Be known by the stream's name, as functions are, since its content has no end."""
        self.digest = digest_of(self._stream)


def digest_of(stream: Stream) -> str:
    return _DIGEST + stream.function.name


def is_stream_digest(digest: str) -> bool:
    return digest.startswith(_DIGEST)
