"""Open text however it was saved: UTF-8 or UTF-16, with or without a mark, or Windows-1252; gzipped or not."""

from __future__ import annotations

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO

from headway.core.errors import InputError
from headway.core.progress import tick

_BLOCK = 1 << 20


def utf16(head: bytes) -> str | None:
    """Return the kind of UTF-16 that text starting with these bytes is in, if any."""
    zeros = [head[start:400:2].count(0) > min(len(head), 400) // 4 for start in (0, 1)]
    if head.startswith(codecs.BOM_UTF16_LE) or zeros == [False, True]:
        return "utf-16-le"
    return "utf-16-be" if head.startswith(codecs.BOM_UTF16_BE) or zeros == [True, False] else None


def open_text(path: Path) -> IO[str]:
    """Line ends all become \\n. Raises InputError where the encoding is in doubt, and OSError."""
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        encoding = _encoding(file, path)  # type: ignore[arg-type]
    text = io.TextIOWrapper(opener(path, "rb"), encoding)
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def _encoding(file: IO[bytes], path: Path) -> str:
    data = file.read(_BLOCK)
    if kind := utf16(data):
        return kind
    decoder, line, broken_at, multibyte = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 1, 0, False
    while data:
        if b"\0" in data:
            raise InputError(f"{path} is not text. Save it as JSONL, CSV or Parquet.")
        if not data.isascii():
            text = decoder.decode(data)
            multibyte |= bool(re.search("[^\0-\x7f\udc80-\udcff]", text))
            if not broken_at and (found := re.search("[\udc80-\udcff]", text)):
                broken_at = line + text.count("\n", 0, found.start())
            if re.search("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udc80-\udcff]{4}", text):
                multibyte = True  # no Western text looks like this
        line, data = line + data.count(b"\n"), file.read(_BLOCK)
        tick()
    if broken_at and multibyte:
        raise InputError(f"{path}, line {broken_at}, is neither UTF-8 nor Windows-1252. Save the whole file as UTF-8.")
    return "cp1252" if broken_at else "utf-8"
