"""Checked rows on disk, with an index in memory. A run keeps both under cache/, so that it reads its data only once."""

from __future__ import annotations

import contextlib
import io
import json
import os
import pickle
import tempfile
import weakref
import zipfile
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from headway.errors import InputError
from headway.picture import Picture
from headway.utils.progress import tick

Row = dict[str, Any]
_Place = tuple[str, int, int]  # a picture's key, and its offset and length in the file of pictures
_PREFIX = "rows-"
_ARRAYS = ("ends", "checksums", "numbers", "hashes", "text_hashes", "order")
_REMEMBERED = 100_000  # pictures that are not stored again if another row has them too


@dataclass(slots=True)
class Summary:
    """What reading every row found out."""

    digest: str = ""
    columns: dict[str, None] = field(default_factory=dict)  # in order of first appearance
    sources: list[tuple[int, str]] = field(default_factory=list)  # each one's first row, and how to name a row of it
    has_messages: bool = False  # whether any prompt is a list of messages
    first_with_pictures: int | None = None  # the first row that has any
    warnings: list[str] = field(default_factory=list)


class RowStore:
    """A file of pickled rows, appended to once and then read by number. Each row is checked against its checksum.

    Pictures are copied into a second file, so a run goes on when their own files have gone. A third lists those files.
    """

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
        self._picture_places: dict[str, _Place] = {}  # by key
        self._files: dict[str, Any] = {}  # by suffix
        self.finished = self._read_index()
        if not self.finished:
            self.remove()
        self._file = self._open(".pickles")
        if self.summary.first_with_pictures is not None:
            self._open(".pictures")

    def __len__(self) -> int:
        return len(self.checksums)

    def append(self, row: Row, prompt_hash: int, text_hash: int, *, has_pictures: bool) -> None:
        try:
            pickled = self._pickled_without_pictures(row) if has_pictures else pickle.dumps(row)
            self._file.write(pickled)
        except OSError:
            with self._explaining():
                raise
        self.ends.append(self.ends[-1] + len(pickled))
        self.checksums.append(zlib.crc32(pickled))
        self.hashes.append(prompt_hash)
        self.text_hashes.append(text_hash)

    def note_picture_files(self, paths: Iterable[Path]) -> None:
        """Have the rows read again if one of these files changes."""
        for path in paths if self.path else ():
            self._open(".sources").write(json.dumps([str(path), _stamp(path)]).encode() + b"\n")

    def finish(self) -> None:
        """Make the rows readable. The index is written last, so a store that was cut short is never opened."""
        with self._explaining():
            for file in self._files.values():
                file.flush()
        if self.path:
            for file in self._files.values():
                os.fsync(file.fileno())
            summary = np.frombuffer(json.dumps(asdict(self.summary)).encode(), np.uint8)
            arrays: dict[str, Any] = {name: np.asarray(getattr(self, name)) for name in _ARRAYS}
            np.savez(self.path.with_suffix(".npz"), summary=summary, **arrays)
        self.finished = True

    def row(self, number: int) -> Row:
        """Read one row. If it is damaged, delete the store and raise InputError."""
        start, end = self.ends[number : number + 2]
        pickled = os.pread(self._file.fileno(), end - start, start)
        if zlib.crc32(pickled) != self.checksums[number]:
            raise self._damaged()
        return dict(_Unpickler(pickled, self._picture_at).load())

    def remove(self) -> None:
        if self.path:
            for suffix in (".npz", ".pickles", ".pictures", ".sources"):
                self.path.with_suffix(suffix).unlink(missing_ok=True)

    def _open(self, suffix: str) -> Any:
        if suffix not in self._files:
            with self._explaining():
                if self.path is None:
                    self._files[suffix] = tempfile.TemporaryFile()  # noqa: SIM115
                else:
                    self.path.parent.mkdir(exist_ok=True)
                    self._files[suffix] = self.path.with_suffix(suffix).open("rb" if self.finished else "w+b")
            weakref.finalize(self, _close, self._files[suffix])
        return self._files[suffix]

    def _pickled_without_pictures(self, row: Row) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self._place_of).dump(row)
        return file.getvalue()

    def _place_of(self, picture: Picture) -> _Place:
        """Return where a picture is in the file of pictures. It is added if need be."""
        if picture.key not in self._picture_places:
            if len(self._picture_places) == _REMEMBERED:
                self._picture_places.clear()
            file = self._open(".pictures")
            self._picture_places[picture.key] = picture.key, file.tell(), len(picture.data)
            file.write(picture.data)
        return self._picture_places[picture.key]

    def _picture_at(self, place: _Place) -> Picture:
        key, start, length = place
        picture = Picture.of(os.pread(self._files[".pictures"].fileno(), length, start))
        if picture.key != key:
            raise self._damaged()
        return picture

    def _damaged(self) -> InputError:
        self.remove()
        return InputError(f"The copy of the data in {self.path or 'TMPDIR'} is damaged. Run the same command again.")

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
            if summary.first_with_pictures is not None and not _pictures_are_current(self.path):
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


class _Pickler(pickle.Pickler):
    """Writes a picture's place instead of its bytes."""

    def __init__(self, file: io.BytesIO, place_of: Callable[[Picture], _Place]) -> None:
        super().__init__(file)
        self._place_of = place_of

    def persistent_id(self, value: object) -> _Place | None:
        return self._place_of(value) if isinstance(value, Picture) else None


class _Unpickler(pickle.Unpickler):
    """Reads each picture once, though a row has it both in its prompt and in its column."""

    def __init__(self, pickled: bytes, picture_at: Callable[[_Place], Picture]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._picture_at = picture_at
        self._pictures: dict[_Place, Picture] = {}

    def persistent_load(self, place: _Place) -> Picture:
        if place not in self._pictures:
            self._pictures[place] = self._picture_at(place)
        return self._pictures[place]


def _pictures_are_current(path: Path) -> bool:
    """Return whether a store has its pictures, and none of their files has changed. A file may have gone."""
    sources = path.with_suffix(".sources")
    if sources.exists():
        with sources.open("rb") as lines:
            for line in lines:
                name, stamp = json.loads(line)
                tick()
                if _stamp(Path(name)) not in (stamp, None):
                    return False
    return path.with_suffix(".pictures").exists()


def _stamp(path: Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        stat = path.stat()
        return [stat.st_size, stat.st_mtime_ns]
    return None


def remove_others(folder: Path, kept: Collection[RowStore]) -> None:
    """Delete the copies of data that the run no longer uses."""
    stems = {store.path.stem for store in kept if store.path}
    for path in folder.glob(f"{_PREFIX}*"):
        if path.stem not in stems:
            path.unlink(missing_ok=True)


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
