"""Checked rows on disk, with an index in memory. A run keeps both under cache/, so that it reads its data only once."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import tempfile
import weakref
import zipfile
import zlib
from array import array
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from headway.errors import InputError

Row = dict[str, Any]
_PREFIX = "rows-"
_ARRAYS = ("ends", "checksums", "numbers", "hashes", "text_hashes", "order")


@dataclass(slots=True)
class Summary:
    """What reading every row found out."""

    digest: str = ""
    columns: dict[str, None] = field(default_factory=dict)  # in order of first appearance
    sources: list[tuple[int, str]] = field(default_factory=list)  # each one's first row, and how to name a row of it
    has_messages: bool = False  # whether any prompt is a list of messages
    warnings: list[str] = field(default_factory=list)


class RowStore:
    """A file of pickled rows, appended to once and then read by number. Each row is checked against its checksum."""

    def __init__(self, folder: Path | None, key: str) -> None:
        """Open the rows kept in the folder under this key, or else begin an empty store.

        With no folder, the rows go to a temporary file.
        """
        self.path = folder / f"{_PREFIX}{key}.pickles" if folder else None
        self.summary = Summary()
        self.ends: Any = array("q", [0])  # where each row ends in the file
        self.checksums: Any = array("I")
        self.numbers: Any = array("q")  # of each row's line in its source
        self.hashes: Any = array("Q")  # of each row's prompt, as it was given
        self.text_hashes: Any = array("Q")  # of its words alone, which the journal has too
        self.order: Any = array("q")  # the rows, as often as their weights say
        self.finished = self._read_index()
        with self._explaining():
            if self.path is None:
                self._file: Any = tempfile.TemporaryFile()  # noqa: SIM115
            else:
                self.path.parent.mkdir(exist_ok=True)
                self._file = self.path.open("rb" if self.finished else "w+b")
        weakref.finalize(self, _close, self._file)

    def __len__(self) -> int:
        return len(self.checksums)

    def append(self, row: Row, prompt_hash: int, text_hash: int) -> None:
        pickled = pickle.dumps(row)
        try:
            self._file.write(pickled)
        except OSError:
            with self._explaining():
                raise
        self.ends.append(self.ends[-1] + len(pickled))
        self.checksums.append(zlib.crc32(pickled))
        self.hashes.append(prompt_hash)
        self.text_hashes.append(text_hash)

    def finish(self) -> None:
        """Make the rows readable. The index is written last, so a store that was cut short is never opened."""
        with self._explaining():
            self._file.flush()
        if self.path:
            os.fsync(self._file.fileno())
            summary = np.frombuffer(json.dumps(asdict(self.summary)).encode(), np.uint8)
            arrays: dict[str, Any] = {name: np.asarray(getattr(self, name)) for name in _ARRAYS}
            np.savez(self.path.with_suffix(".npz"), summary=summary, **arrays)
        self.finished = True

    def row(self, number: int) -> Row:
        """Read one row. If it is damaged, delete the store and raise InputError."""
        start, end = self.ends[number : number + 2]
        pickled = os.pread(self._file.fileno(), end - start, start)
        if zlib.crc32(pickled) != self.checksums[number]:
            self.remove()
            raise InputError(f"The copy of the data in {self.path or 'TMPDIR'} is damaged. Run the same command again.")
        return dict(pickle.loads(pickled))

    def remove(self) -> None:
        if self.path:
            self.path.with_suffix(".npz").unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)

    def _read_index(self) -> bool:
        """Load the index, and return whether the folder had these rows, whole."""
        if self.path is None:
            return False
        try:
            with self.path.with_suffix(".npz").open("rb") as file, np.load(file) as index:
                summary = Summary(**json.loads(index["summary"].tobytes()))
                arrays = {name: index[name] for name in _ARRAYS}
            if self.path.stat().st_size != arrays["ends"][-1]:
                return False
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            return False
        self.summary = summary
        for name, values in arrays.items():
            setattr(self, name, values)
        return True

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Name TMPDIR when it is at fault. A full run folder is explained where all its writes are."""
        try:
            yield
        except OSError as error:
            if self.path:
                raise
            folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
            raise InputError(
                f"The rows cannot be kept in the temporary folder {folder}: {error.strerror}. "
                "Free space there, or set TMPDIR to a folder with room for a copy of the data."
            ) from None


def remove_others(folder: Path, kept: Collection[RowStore]) -> None:
    """Delete the copies of data that the run no longer uses."""
    stems = {store.path.stem for store in kept if store.path}
    for path in folder.glob(f"{_PREFIX}*"):
        if path.stem not in stems:
            path.unlink(missing_ok=True)


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
