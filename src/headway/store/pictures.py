"""episodes/pictures/: each picture of the journal once, in a file that is named after its content."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from headway.picture import Picture
from headway.store import files
from headway.utils.progress import tick

_KEY = re.compile("[0-9a-f]{32}")


class PictureStore:
    """Writes and reads the pictures. Once told which files refer to which, it removes those that none refers to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.size = 0  # of the pictures that are referred to, in bytes
        self._keys: dict[Path, Collection[str]] = {}  # by the file that refers to them
        self._references = Counter[str]()
        self._sizes: dict[str, int] = {}

    def write(self, pictures: Iterable[Picture]) -> None:
        """Write the pictures through to the disk. One that is there already is written again only if it is damaged."""
        for picture in pictures:
            if self.read(picture.key).data != picture.data:
                self.folder.mkdir(exist_ok=True)
                files.replace_file(self.folder / picture.key, picture.data)
            tick()

    def read(self, key: str) -> Picture:
        """Return a picture. If its file is missing or damaged, it has no data."""
        with contextlib.suppress(OSError):
            picture = Picture.of((self.folder / key).read_bytes() if _KEY.fullmatch(key) else b"")
            if picture.key == key:
                return picture
        return Picture(key, b"")

    def refer(self, file: Path, keys: Collection[str]) -> None:
        """Note that a file now refers to just these pictures, and remove those that it was the last to refer to."""
        for key in keys:
            if not self._references[key]:
                self._sizes[key] = self._size_of(key)
                self.size += self._sizes[key]
            self._references[key] += 1
        for key in self._keys.pop(file, ()):
            self._references[key] -= 1
            if not self._references[key]:
                del self._references[key]
                self.size -= self._sizes.pop(key)
                (self.folder / key).unlink(missing_ok=True)
        if keys:
            self._keys[file] = keys

    def remove_orphans(self) -> None:
        """Remove the pictures that no file refers to, which a killed process may have left."""
        for name in os.listdir(self.folder):
            if _KEY.fullmatch(name) and name not in self._references:
                (self.folder / name).unlink(missing_ok=True)
                tick()

    def _size_of(self, key: str) -> int:
        with contextlib.suppress(OSError):
            return (self.folder / key).stat().st_size
        return 0
