"""Read a text file however it was saved, gzipped or not. chardet chooses the encoding unless the user names one."""

from __future__ import annotations

import codecs
import gzip
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from headway.errors import InputError
from headway.utils.progress import tick
from headway.utils.text import shorten

_BLOCK = 1 << 20
# Windows-1252 is the only one-byte code page offered. Given more, chardet reads "naïve" as Czech and "£5" as Polish.
_CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030", "cp932", "cp949", "big5")


def detect(sample: bytes) -> str:
    """Return Python's name for the encoding that these bytes seem to be in."""
    import chardet

    found = chardet.detect(sample, include_encodings=_CANDIDATES, max_bytes=len(sample) + 1)
    return codecs.lookup(found["encoding"] or "utf-8").name


def read_lines(
    path: Path, *, longest: int, warn: Callable[[str], None], fix: str, encoding: str | None = None
) -> Iterator[str]:
    """Yield the file's lines, with every line end as \\n. A line of over `longest` characters is cut after one more.

    `warn` is told if the encoding is a guess, and `fix` says what the user can do about a wrong one.
    Raises InputError for what is not text in that encoding, and OSError.
    """
    with _open(path) as file:
        sample = _sample(file)
    detected = detect(sample) if sample else "utf-8"
    looks_unicode = detected.startswith("utf")
    if encoding is None and not looks_unicode:
        shown = shorten(sample.decode(detected, "replace").strip(), 120)
        warn(f"{path} is not UTF-8, so its encoding was guessed: {_name(detected)}. If {shown!r} is garbled, {fix}.")
    elif encoding and sample and looks_unicode and not codecs.lookup(encoding).name.startswith("utf"):
        warn(f"{path} is read as {encoding}, as you asked, but it looks like {_name(detected)}.")

    number = 0
    with io.TextIOWrapper(_open(path), encoding or detected) as text:
        try:
            while line := text.readline(longest + 1):
                number += 1
                if "\0" in line:
                    raise InputError(f"{path} is not text: line {number} holds a zero byte. If it is text, {fix}.")
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeDecodeError as error:
            number += 1 + error.object[: error.start].count(b"\n")  # the decoder reads ahead
            raise InputError(
                f"{path}, line {number}, is not {_name(encoding or detected)} text. Correct that line, or {fix}."
            ) from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path, "rb") if zipped else path.open("rb")  # type: ignore[return-value]


def _sample(file: IO[bytes]) -> bytes:
    """Return the first line that is more than plain ASCII, or nothing.

    One line decides, so that a later one in another encoding is named as an error instead of changing the guess.
    """
    while block := file.read(_BLOCK):
        if b"\0" in block:  # UTF-16 cannot be cut into lines before it is decoded
            return block
        if not block.isascii():
            block += file.readline(_BLOCK)
            return next(line for line in block.splitlines(keepends=True) if not line.isascii())
        tick()
    return b""


def _name(encoding: str) -> str:
    """Return an encoding's name as people know it."""
    if encoding.startswith("utf"):
        return encoding.upper().removesuffix("-SIG")
    names = {"cp1252": "Windows-1252 (cp1252)", "gb18030": "GBK (gb18030)", "cp932": "Shift JIS (cp932)"}
    return names.get(encoding, encoding)
