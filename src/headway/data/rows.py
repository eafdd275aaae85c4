"""Rows of prompts: checked once from end to end, known by their content, and kept on disk rather than in memory."""

from __future__ import annotations

import bisect
import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headway import content
from headway.config.settings import names_data
from headway.data import files, hub, messages, picture_rows, row_shapes
from headway.data.pictures import PictureReader, Urls
from headway.data.row_store import Row, RowStore
from headway.data.supervised_rows import Completions
from headway.errors import InputError, did_you_mean
from headway.types import Prompt, with_row_pictures
from headway.utils.progress import tick
from headway.utils.text import shorten

_DEEPEST = 100
_CACHE_VERSION = 2  # raise it whenever the same file would give other rows, or be refused


@dataclass(frozen=True, slots=True)
class HeldOutRule:
    """Which prompts `eval.share` holds out. A run keeps its rule, so that adding rows moves none to the other side."""

    below: int  # those whose hash is below this
    among: int  # and that occur in this many first rows


class Rows:
    """A data set as a sequence of checked rows, in which each row occurs as often as its source's weight says."""

    def __init__(
        self,
        data: Any,
        prompt_column: str,
        setting: str = "data",
        dialect: str = "plain",
        *,
        encoding: str | None = None,
        cache: Path | None = None,
        urls: Urls | None = None,
        completions: Completions | None = None,
    ) -> None:
        """Read and check `data`, as the setting gives it. Raises InputError, naming the first bad row.

        With a `cache` folder, files that have not changed since they were last read are not read again.
        """
        self._column = prompt_column
        self._dialect = dialect
        self._completions = completions
        self._pictures = PictureReader(urls or Urls())
        self.name = data if isinstance(data, str) else setting
        sources = files.find(data, setting) if isinstance(data, str | dict) else []
        stamps = [source.stamp for source in sources]
        identity = repr([_CACHE_VERSION, prompt_column, dialect, encoding, stamps, completions])
        key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        all_on_disk = bool(stamps) and all(stamps)
        self.store = RowStore(cache if all_on_disk else None, key)
        self.has_text_files = any(source.is_text for source in sources)
        if not self.store.finished:
            try:
                self._fill(self._from_files(sources, encoding) if sources else self._from_python(data, setting))
            except (InputError, OSError):
                self.store.remove()
                raise
        self.columns = self.store.summary.columns
        self.digest = self.store.summary.digest
        self._order = self.store.order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Row:
        """Return a row with every column, None where it has none."""
        return dict.fromkeys(self.columns) | self.store.row(self._order[index])

    def where(self, index: int) -> str:
        """Return where a row came from, for messages: "train.jsonl, line 7"."""
        return self._place(self._order[index])

    @property
    def first_with_pictures(self) -> str | None:
        """Where the first row that has a picture came from, or None if no row has one."""
        stored = self.store.summary.first_with_pictures
        return None if stored is None else self._place(stored)

    def holds(self, prompts: Sequence[Prompt]) -> list[bool]:
        """Return, for each prompt, whether any row has it with the same pictures."""
        wanted = np.array([_hash(_words(prompt)) for prompt in prompts], np.uint64)
        return list(np.isin(wanted, np.asarray(self.store.text_hashes)).tolist())

    def held_out_rule(self, share: float) -> HeldOutRule:
        """Return the rule that holds out this share of the prompts."""
        hashes = np.asarray(self.store.hashes)[np.asarray(self._order)]
        distinct = np.unique(hashes)
        if len(distinct) < 2:
            raise InputError(f"{self.name} has only one prompt, so eval.share cannot hold any out. Give eval.data.")
        wanted = round(share * len(distinct))
        count = min(max(1, wanted), len(distinct) - 1)  # each side gets at least one
        return HeldOutRule(below=int(distinct[count]), among=len(self.store))

    def split(self, share: float, rule: HeldOutRule | None = None) -> tuple[Rows, Rows]:
        """Return the rows to train on and those to hold out. Rows with the same prompt stay on one side."""
        rule = rule or self.held_out_rule(share)
        order = np.asarray(self._order)
        hashes = np.asarray(self.store.hashes)[order]
        chosen = (hashes < np.uint64(rule.below)) & (order < rule.among)
        held = np.isin(hashes, hashes[chosen])
        if held.all() or not held.any():
            side = "train on" if held.any() else "hold out"
            raise InputError(
                f"{self.name} is not the same as when the run began, and has none of the prompts to {side}. "
                "Put those rows back, or choose another `out` to start a new run."
            )
        train = copy.copy(self)
        train._order = order[~held]
        train.digest = f"{self.digest} less {share}"
        held_out = copy.copy(self)
        held_out._order = np.unique(order[held])
        held_out.digest = f"{share} of {self.digest}"
        return train, held_out

    def _fill(self, read: Iterator[tuple[float, object]]) -> None:
        """Check and store every row, each given with its source's weight."""
        store = self.store
        summary = store.summary
        digest = hashlib.sha256()
        incomplete: tuple[int, str] | None = None  # the first row that seems to have lost a picture, and why
        for weight, raw in read:
            stored = len(store)
            row, written = self._checked(raw, stored)
            prompt = row[self._column]
            shown = with_row_pictures(prompt, row)
            has_pictures = isinstance(shown, list) and bool(content.pictures_in(shown))
            if has_pictures and summary.first_with_pictures is None:
                summary.first_with_pictures = stored
            if not (has_pictures or incomplete) and (why := picture_rows.why_incomplete(row, self._column)):
                incomplete = stored, why
            if incomplete and summary.first_with_pictures is not None:
                raise InputError(f"{self._place(incomplete[0])} {incomplete[1]}")
            kept = row | {self._column: messages.as_text(prompt)}
            store.append(kept, _hash(shown), _hash(_words(shown)), has_pictures=has_pictures)
            store.note_picture_files(self._pictures.files_read)
            self._pictures.files_read.clear()
            self._warn_of_unread_media(row, stored)
            summary.columns |= dict.fromkeys(row)
            summary.has_messages |= isinstance(prompt, list)
            first_of_source, _ = summary.sources[-1]
            for _ in range(_repeats(stored - first_of_source, weight)):
                store.order.append(stored)
                digest.update(written)
            tick()
        if not store.order:
            raise InputError(f"{self.name} has no rows. Give one a prompt, such as {self._example}.")
        summary.digest = digest.hexdigest()[:16]
        store.finish()

    def _warn_of_unread_media(self, row: Row, stored: int) -> None:
        """Warn of each column, new in this row, that seems to hold media which the model is not shown."""
        summary = self.store.summary
        new_columns = {name: value for name, value in row.items() if name not in summary.columns}
        for name in messages.unread_media_columns(new_columns):
            if not content.pictures_of_row({name: row[name]}):
                summary.warnings.append(
                    f'{self._place(stored)} seems to have a picture, video or sound in "{name}". That column goes to '
                    'the rewards alone: the model sees only the pictures in the prompt, "image" or "images".'
                )

    def _from_files(self, sources: list[files.DataSource], encoding: str | None) -> Iterator[tuple[float, object]]:
        store = self.store
        wanted = row_shapes.prompt_columns(self._dialect, self._column)
        if self._completions:
            wanted += [*row_shapes.DIALOGUES, self._completions.column]
        for source in sources:
            first = len(store)
            used = len(store.order)
            self._pictures.folder = source.folder
            unit = "line" if source.is_text else "row"
            store.summary.sources.append((first, f"{source.name}, {unit} \0"))  # `_place` puts the number at \0
            for number, raw in files.read(source, wanted, encoding, store.summary.warnings.append):
                store.numbers.append(number)
                yield source.weight, raw
            if len(store.order) == used:
                why = "has no rows" if len(store) == first else f"has too few rows for a weight of {source.weight}"
                store.summary.warnings.append(f"{source.name} {why}, so nothing of it is used.")

    def _from_python(self, data: Any, setting: str) -> Iterator[tuple[float, object]]:
        store = self.store
        store.summary.sources.append((0, f"{setting}[\0]"))
        if isinstance(data, list) and data and all(isinstance(row, str) and names_data(row, Path()) for row in data):
            store.summary.warnings.append(
                f"{setting} is a list of strings, so {shorten(repr(data[0]), 80)} is itself a prompt. "
                "To read files, give a list of pathlib.Path."
            )
        rows = data if isinstance(data, list) else hub.rows_of(data, setting)
        for number, raw in enumerate(rows):
            store.numbers.append(number)
            yield 1, raw

    def _place(self, stored: int) -> str:
        sources = self.store.summary.sources
        index = bisect.bisect_right(sources, stored, key=lambda entry: entry[0]) - 1
        _, pattern = sources[index]
        return pattern.replace("\0", str(self.store.numbers[stored]))

    @property
    def _example(self) -> str:
        return json.dumps({self._column: "What is 2 + 2?"})

    def _checked(self, given: object, stored: int) -> tuple[Row, bytes]:
        """Return the row, and its content in a form that does not depend on the file."""
        column = self._column
        if not isinstance(given, dict | str | list):
            raise InputError(f"{self._place(stored)} is not an object. A row looks like {self._example}.")
        row = given if isinstance(given, dict) else {column: given}
        split = self._completions.split(row, column) if self._completions else row
        row = row_shapes.reshape(row, self._dialect, column) if split is row else split
        if self._completions and (problem := self._completions.problem(row, column)):
            raise InputError(f"{self._place(stored)} {problem}")
        if column not in row:
            hint = ' For rows like ms-swift\'s, set data_dialect = "swift", which drops a final answer.'
            looks_like_swift = "messages" in row or "query" in row
            swift = hint if looks_like_swift else ""
            raise InputError(
                f'{self._place(stored)} has no column "{column}". Its columns are: {shorten(", ".join(row), 300)}.'
                f"{did_you_mean(column, row)} Name the one to use with prompt_column.{swift}"
            )
        if problem := messages.problem(row[column]):
            raise InputError(f'{self._place(stored)}: "{column}" {problem}. Give text, or a list of {{role, content}}.')
        try:
            row = picture_rows.with_pictures(row, column, self._pictures.read)
            written = json.dumps(row, sort_keys=True, ensure_ascii=False, default=str).encode()
        except picture_rows.RowError as error:
            raise InputError(f"{self._place(stored)}: {error}") from None
        except UnicodeEncodeError:
            raise InputError(f"{self._place(stored)} holds half of a surrogate pair, which is not text.") from None
        brackets = written.count(b"[") + written.count(b"{")  # a cheap upper bound on the depth
        if brackets > _DEEPEST and _depth(row) > _DEEPEST:
            raise InputError(f"{self._place(stored)} is nested too deeply, over {_DEEPEST} levels.")
        key = messages.video_or_sound_column(row)
        if key and key != column:
            raise InputError(
                f'{self._place(stored)} has a video or sound in "{key}", and headway reads only text and pictures. '
                "Remove that column, or rename it if it is only for the rewards."
            )
        return row, written


def _repeats(index: int, weight: float) -> int:
    """Return how often a source's row occurs. A weight of 0.5 takes every other row, and 2 takes each twice."""
    before = int(index * weight + 1e-9)
    after = int((index + 1) * weight + 1e-9)
    return after - before


def _hash(prompt: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(prompt).encode(), digest_size=8).digest())


def _words(prompt: Prompt) -> object:
    """Return what a prompt says, without the system message that `system_prompt` may have added."""
    text = messages.as_text(prompt)
    return text if isinstance(text, str) else [m.get("content") for m in text if m["role"] != "system"]


def _depth(value: object) -> int:
    """Return how deeply lists and dicts are nested, without recursion."""
    level = [value]
    depth = 0
    while True:
        children: list[object] = []
        for node in level:
            if isinstance(node, dict):
                children.extend(node.values())
            elif isinstance(node, list):
                children.extend(node)
        if not children:
            return depth
        level = children
        depth += 1
