"""Rows out of files as people save them. Each comes with the number of its line, or of its row."""

from __future__ import annotations

import csv
import glob
import importlib.util
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from headway.core.encoding import open_text
from headway.core.errors import InputError, did_you_mean, summarize
from headway.core.text import shorten

LONGEST_ROW = 64 << 20
LARGEST_ARRAY = 256 << 20  # a JSON array is read whole
_TITLE_LINES = 20
Numbered = Iterator[tuple[int, object]]


def column_name(header: str) -> str:
    return "_".join(header.lower().split())


def expand(name: str, setting: str) -> list[str]:
    """Return the files or data sets that a setting names."""
    if name.startswith("<"):
        raise InputError(f"{setting} was passed from Python, so it is not on disk. Name a file.")
    if name.startswith("hf:") or Path(name).exists():
        return [name]
    if found := sorted(glob.glob(name, recursive=True)):
        return found
    hint = did_you_mean(Path(name).name, [path.name for path in Path(name).parent.glob("*.*")])
    raise InputError(f'{setting}: {name} does not exist.{hint} A data set on the hub is written "hf:owner/name".')


def read(name: str, prompt_columns: Collection[str]) -> tuple[str, Numbered]:
    """Return what the numbers count, and the rows. A table's header is the line with one of the prompt columns."""
    path = Path(name)
    if name.startswith("hf:") or path.is_dir():
        return "row", _guarded(name, _dataset(name))
    if not path.is_file():
        raise InputError(f"{name} is not a file. Give a JSONL, JSON, Parquet, CSV, TSV or text file.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return "row", _guarded(name, _parquet(path))
    return "line", _guarded(name, _text_file(path, suffix, prompt_columns))


def _guarded(name: str, rows: Numbered) -> Numbered:
    try:
        yield from rows
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{name} cannot be read: {summarize(error)}") from None


def _parquet(path: Path) -> Numbered:
    import pyarrow.parquet as pq

    batches = pq.ParquetFile(path).iter_batches(1024, use_threads=False)
    yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _dataset(name: str) -> Numbered:
    """`hf:owner/name[:config][@split]`, or a folder written by save_to_disk."""
    if importlib.util.find_spec("datasets") is None:
        raise InputError(f"{name} needs the datasets library. Install it with `pip install datasets`.")
    import datasets

    if name.startswith("hf:"):
        source, _, split = name.removeprefix("hf:").partition("@")
        rows = datasets.load_dataset(*source.split(":", 1), split=split or "train")
    elif isinstance(rows := datasets.load_from_disk(name), datasets.DatasetDict):
        raise InputError(
            f"{name} has the splits {', '.join(rows)}. Name one, as in {name}/{next(iter(rows), 'train')}."
        )
    yield from enumerate(rows, 1)


def _text_file(path: Path, suffix: str, prompt_columns: Collection[str]) -> Numbered:
    with open_text(path) as file:
        lines = _lines(file, path)
        if suffix in (".csv", ".tsv"):
            yield from _table(lines, path, prompt_columns)
        elif suffix == ".txt":
            yield from ((number, line.rstrip("\n")) for number, line in enumerate(lines, 1) if line.strip())
        else:
            yield from _json(lines, path)


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise InputError(f"{path}, line {number}, is over {LONGEST_ROW >> 20} MB. Put one row on a line.")
        yield line


def _json(lines: Iterator[str], path: Path) -> Numbered:
    """The content, not the name, tells JSON lines from one array."""
    numbered = itertools.dropwhile(lambda entry: not entry[1].strip(), enumerate(lines, 1))
    for first, line in numbered:
        if not line.lstrip().startswith("["):
            rest = itertools.chain([(first, line)], numbered)
            yield from ((number, _parse(text, 0, number, path, whole=True)[0]) for number, text in rest if text.strip())
            return
        pieces, size = [line], 0
        for _, text in numbered:
            pieces.append(text)
            if (size := size + len(text)) > LARGEST_ARRAY:
                raise InputError(f"{path} is one JSON array of over {LARGEST_ARRAY >> 20} MB. Save it as JSONL.")
        yield from _array("".join(pieces), first, path)


def _array(text: str, line: int, path: Path) -> Numbered:
    counted, at = 0, text.index("[") + 1
    while (gap := re.compile(r"\s*,?\s*").match(text, at)) and not text.startswith("]", at := gap.end()):
        line, counted = line + text.count("\n", counted, at), at
        row, at = _parse(text, at, line, path, whole=False)
        yield line, row
    if text[at + 1 :].strip():
        raise InputError(f"{path} goes on after its array. Give one array of rows, or one object on each line.")


def _parse(text: str, at: int, line: int, path: Path, *, whole: bool) -> tuple[Any, int]:
    try:
        return (json.loads(text), 0) if whole else json.JSONDecoder().raw_decode(text, at)
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        problem = f"is not valid JSON ({cause}). Give one whole object on each line, or one array of them"
    raise InputError(f"{path}, line {line}, {problem}.")


def _table(lines: Iterator[str], path: Path, prompt_columns: Collection[str]) -> Numbered:
    """Every value stays text, so that 007 is not 7."""
    csv.field_size_limit(LONGEST_ROW)
    top = list(itertools.islice(lines, _TITLE_LINES))
    if not any(map(str.strip, top)):
        raise InputError(f"{path} is empty. Give a header, and a row for each prompt.")
    skipped, delimiter, names = _header(top, path, prompt_columns)
    spaced = 0 < top[skipped - 1].count(delimiter) == top[skipped - 1].count(f"{delimiter} ")  # as people type them
    rest = itertools.chain(top[skipped:], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {number}: {error}. Put quotes round the whole cell, and double any inside."
            ) from None
        if cells is None:
            return
        if any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{path}, line {number}, has {len(cells)} cells under {len(names)} headers. Quote any that holds "
                f"a {delimiter!r}."
            )
        if any(map(str.strip, cells)):
            if missing := next(filter(None, names[len(cells) :]), None):
                raise InputError(f'{path}, line {number}, has no cell for "{missing}". Add one, even if it is empty.')
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield number, row | {name: _messages(row[name]) for name in row.keys() & prompt_columns}


def _header(top: list[str], path: Path, prompt_columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Return how many lines precede the rows, the delimiter, and the columns. A title may stand above the header."""
    spelt = {column_name(name): name for name in prompt_columns}
    options = [
        (
            number,
            delimiter,
            [spelt.get(name, name) for name in map(column_name, next(csv.reader([line], delimiter=delimiter), []))],
        )
        for number, line in enumerate(top, 1)
        for delimiter in ",;\t|"
        if len(line) < 100_000
    ]
    if not (found := [option for option in options if set(option[2]) & set(prompt_columns)]):
        likeliest: list[str] = max((names for _, _, names in options[:8]), key=len, default=[])
        columns = ", ".join(likeliest)
        raise InputError(
            f'{path} has no column "{next(iter(prompt_columns))}". Its columns are: {shorten(columns, 300)}. '
            "Name the one to use with prompt_column."
        )
    number, delimiter, names = min(found, key=lambda option: (len(option[2]) == 1, option[0]))
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f'{path}, line {number}, has two columns called "{twice}". Rename one.')
    return number, delimiter, names


def _messages(cell: str) -> object:
    if re.match(r'\s*\[\s*\{\s*"(role|content)"', cell):
        return json.loads(cell)
    return cell
