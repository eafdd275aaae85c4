"""Rows of prompts: checked once from end to end, known by their content, and kept on disk rather than in memory."""

from __future__ import annotations

import bisect
import copy
import hashlib
import json
import os
import pickle
import re
import tempfile
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from headway.core.errors import InputError, did_you_mean
from headway.core.progress import tick
from headway.core.text import shorten
from headway.rollout import files, shapes

Row = dict[str, Any]
_DEEPEST = 100


class Rows:
    def __init__(self, data: Any, prompt_column: str, setting: str = "data", dialect: str = "plain") -> None:
        """data: as the setting gives it. Raises InputError, naming the first bad row."""
        self._column, self._dialect = prompt_column, dialect
        self.name = data if isinstance(data, str) else setting
        self.columns: dict[str, None] = {}  # in order of first appearance
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the process)
        self._ends, self._numbers, self._hashes = array("q", [0]), array("q"), array("Q")  # by stored row
        self._sources: list[tuple[int, str]] = []  # each one's first stored row, and how to name a row of it
        self._order: Any = array("q")  # the stored rows, as often as their weights say
        digest = hashlib.sha256()
        for weight, raw in self._read(data, setting):
            stored, nth = len(self._numbers) - 1, len(self._numbers) - self._sources[-1][0]
            row, content = self._checked(raw, stored)
            self._ends.append(self._ends[-1] + self._spool.write(pickle.dumps(row)))
            self._hashes.append(
                int.from_bytes(hashlib.blake2b(repr(row[prompt_column]).encode(), digest_size=8).digest())
            )
            self.columns |= dict.fromkeys(row)
            for _ in range(int(nth * weight + 1e-9) - int((nth - 1) * weight + 1e-9)):
                self._order.append(stored)
                digest.update(content)
            tick()
        if not self._order:
            raise InputError(f"{self.name} has no rows. Give one a prompt, such as {self._example}.")
        self._spool.flush()
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Row:
        """Return a row with every column, None where it has none."""
        start, end = self._ends[self._order[index] : self._order[index] + 2]
        return dict.fromkeys(self.columns) | dict(pickle.loads(os.pread(self._spool.fileno(), end - start, start)))

    def where(self, index: int) -> str:
        return self._place(self._order[index])

    def split(self, share: float) -> tuple[Rows, Rows]:
        """Return the rows to train on and those to hold out. Rows with the same prompt stay on one side."""
        order = np.asarray(self._order)
        hashes = np.asarray(self._hashes)[order]
        if len(distinct := np.unique(hashes)) < 2:
            raise InputError(f"{self.name} has only one prompt, so eval.share cannot hold any out. Give eval.data.")
        held = hashes < distinct[min(max(1, round(share * len(distinct))), len(distinct) - 1)]
        train, held_out = copy.copy(self), copy.copy(self)
        train._order, held_out._order = order[~held], np.unique(order[held])
        train.digest, held_out.digest = f"{self.digest} less {share}", f"{share} of {self.digest}"
        return train, held_out

    def _read(self, data: Any, setting: str) -> Iterator[tuple[float, object]]:
        if isinstance(data, str | dict):
            weights, wanted = (
                {data: 1} if isinstance(data, str) else data,
                shapes.prompt_columns(self._dialect, self._column),
            )
            named = ((name, weight) for given, weight in weights.items() for name in files.expand(given, setting))
            sources: Any = ((weight, name, *files.read(name, wanted)) for name, weight in named)
        else:
            sources = [(1, setting, "", enumerate(data))]
        for weight, name, unit, rows in sources:
            self._sources.append((len(self._numbers), f"{name}, {unit} \0" if unit else f"{name}[\0]"))
            for number, raw in rows:
                self._numbers.append(number)
                yield weight, raw

    def _place(self, stored: int) -> str:
        source = self._sources[bisect.bisect_right(self._sources, stored, key=lambda entry: entry[0]) - 1]
        return source[1].replace("\0", str(self._numbers[stored]))

    @property
    def _example(self) -> str:
        return json.dumps({self._column: "What is 2 + 2?"})

    def _checked(self, given: object, stored: int) -> tuple[Row, bytes]:
        """Return the row, and its content in a form that does not depend on the file."""
        column = self._column
        if not isinstance(given, dict | str | list):
            raise InputError(f"{self._place(stored)} is not an object. A row looks like {self._example}.")
        row = shapes.reshape(given if isinstance(given, dict) else {column: given}, self._dialect, column)
        if column not in row:
            swift = ' For ms-swift\'s rows, set data_dialect = "swift".' * bool({"messages", "query"} & row.keys())
            raise InputError(
                f'{self._place(stored)} has no column "{column}". Its columns are: {shorten(", ".join(row), 300)}.'
                f"{did_you_mean(column, row)} Name the one to use with prompt_column.{swift}"
            )
        if problem := _problem(row[column]):
            raise InputError(f'{self._place(stored)}: "{column}" {problem}. Give text, or a list of {{role, content}}.')
        try:
            content = json.dumps(row, sort_keys=True, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise InputError(f"{self._place(stored)} holds half of a surrogate pair, which is not text.") from None
        if content.count(b"[") + content.count(b"{") > _DEEPEST and _depth(row) > _DEEPEST:
            raise InputError(f"{self._place(stored)} is nested too deeply, over {_DEEPEST} levels.")
        return row, content


def _depth(value: object) -> int:
    level, depth = [value], 0
    while level := [x for v in level if isinstance(v, dict | list) for x in (v.values() if isinstance(v, dict) else v)]:
        depth += 1
    return depth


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
