"""Rows of prompts: checked once from end to end, known by their content, and read again only when needed."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import re
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headway.core.errors import InputError, did_you_mean
from headway.core.progress import tick
from headway.core.text import shorten

LONGEST_ROW = 64 << 20
Row = dict[str, Any]


class Rows:
    def __init__(self, data: Any, prompt_column: str, setting: str = "data") -> None:
        """data: a JSONL path, a list or a datasets.Dataset. Raises InputError, naming the first bad row."""
        self._prompt_column = prompt_column
        self._file = _JsonLines(data, setting) if isinstance(data, str) else None
        self._rows = self._file or data
        self.name = data if isinstance(data, str) else setting
        self.columns: dict[str, None] = {}  # in order of first appearance
        self.has_chat = False
        digest, self._count = hashlib.sha256(), 0
        for index, raw in enumerate(self._rows):
            row = self._checked(raw, index)
            self.columns |= dict.fromkeys(row)
            self.has_chat |= not isinstance(row[prompt_column], str)
            try:
                digest.update(json.dumps(row, sort_keys=True, ensure_ascii=False, default=str).encode())
            except UnicodeEncodeError:
                raise InputError(f"{self.where(index)} holds half of a surrogate pair, which is not text.") from None
            self._count += 1
            tick()
        if not self._count:
            raise InputError(f"{self.name} has no rows. Give one a prompt, such as {self._example}.")
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        """Return a row with every column, None where it has none."""
        return dict.fromkeys(self.columns) | self._checked(self._rows[index], index)

    def where(self, index: int) -> str:
        return f"{self.name}, line {self._file.line_numbers[index]}" if self._file else f"{self.name}[{index}]"

    @property
    def _example(self) -> str:
        return json.dumps({self._prompt_column: "What is 2 + 2?"})

    def _checked(self, row: object, index: int) -> Row:
        column = self._prompt_column
        if not isinstance(row, dict):
            if self._file or not isinstance(row, str | list):
                raise InputError(f"{self.where(index)} is not an object. A row looks like {self._example}.")
            row = {column: row}
        if column not in row:
            raise InputError(
                f'{self.where(index)} has no column "{column}". Its columns are: {shorten(", ".join(row), 300)}.'
                f"{did_you_mean(column, row)} Name the one to use with prompt_column."
            )
        if problem := _problem(row[column]):
            raise InputError(f'{self.where(index)}: "{column}" {problem}. Give text, or a list of {{role, content}}.')
        return row


def _problem(prompt: object) -> str | None:
    if not isinstance(prompt, str | list | None):
        return f"is {shorten(repr(prompt), 60)}"
    if not prompt:
        return "is empty"
    for number, message in enumerate(prompt if isinstance(prompt, list) else [], 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            return f"has no role in message {number}"
        if not re.fullmatch("[a-z_]+", message["role"]):  # many templates would drop the message without a word
            return f'has the role {shorten(repr(message["role"]), 40)} in message {number}, rather than one like "user"'
        if not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            return f"has no text content in message {number}"
    return None


class _JsonLines:
    """Keeps only each row's place in the file, so that memory does not grow with the text."""

    def __init__(self, name: str, setting: str) -> None:
        self._path = Path(name)
        if name.startswith("<"):
            raise InputError(f"{setting} was passed from Python, so it is not on disk. Name a JSONL file.")
        if not self._path.is_file():
            siblings = [path.name for path in self._path.parent.glob("*.json*")]
            what = "is not a file" if self._path.exists() else "does not exist"
            raise InputError(f"{setting}: {name} {what}.{did_you_mean(self._path.name, siblings)} Give a JSONL file.")
        try:
            self._handle = self._path.open("rb")
        except OSError as error:
            raise InputError(f"{setting}: {name} cannot be read: {error.strerror}.") from None
        self.line_numbers, self._starts, self._sizes, self._crcs = (array("q") for _ in range(4))

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._handle.close()

    def __iter__(self) -> Iterator[object]:
        head = self._handle.read(4)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head:
            raise InputError(f"{self._path} is not UTF-8 text (it may be UTF-16, or compressed). Save it as UTF-8.")
        start = self._handle.seek(3 if head.startswith(codecs.BOM_UTF8) else 0)
        for number, raw in enumerate(iter(lambda: self._handle.readline(LONGEST_ROW + 1), b""), 1):
            if len(raw) > LONGEST_ROW:
                raise InputError(f"{self._path}, line {number}, is over {LONGEST_ROW >> 20} MB. Put one row on a line.")
            if raw.strip():
                self.line_numbers.append(number)
                self._starts.append(start)
                self._sizes.append(len(raw))
                self._crcs.append(zlib.crc32(raw))
                yield self._parse(raw, number)
            start += len(raw)

    def __getitem__(self, index: int) -> object:
        raw = os.pread(self._handle.fileno(), self._sizes[index], self._starts[index])
        if zlib.crc32(raw) != self._crcs[index]:
            raise InputError(f"{self._path} was changed while the run was reading it. Put it back, and resume.")
        return self._parse(raw, self.line_numbers[index])

    def _parse(self, raw: bytes, number: int) -> object:
        try:
            return json.loads(raw.decode())
        except UnicodeDecodeError:
            problem = "is not UTF-8 text. Save the file as UTF-8"
        except RecursionError:
            problem = "is nested too deeply"
        except ValueError as error:
            cause = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            problem = f"is not valid JSON ({cause}). JSONL has one whole object on each line"
        raise InputError(f"{self._path}, line {number}, {problem}.")
