"""Rows out of files as people save them. Each comes with the number of its line, or of its row."""

from __future__ import annotations

import ast
import csv
import glob
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headway.data import hub
from headway.errors import InputError, did_you_mean
from headway.utils.encoding import read_lines
from headway.utils.text import shorten, summarize

LONGEST_ROW = 64 << 20
LARGEST_ARRAY = 256 << 20  # a JSON array is read whole
_TITLE_LINES = 20
_ENCODING_FIX = 'name the encoding with data_encoding, as in data_encoding = "cp1250"'
Numbered = Iterator[tuple[int, object]]


@dataclass(frozen=True, slots=True)
class DataSource:
    """One file or data set, found but not yet read."""

    name: str
    weight: float
    dataset: Any = None  # if the datasets library opened it

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    @property
    def is_text(self) -> bool:
        return self.dataset is None and self.suffix not in (".parquet", ".pq")

    @property
    def stamp(self) -> str | None:
        """Something that changes whenever the rows may have, or None if they are only in memory."""
        paths = [self.name] if self.dataset is None else [file["filename"] for file in self.dataset.cache_files]
        marks = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, paths)]
        return repr((self.name, self.weight, marks)) if marks else None


def column_name(header: str) -> str:
    return "_".join(header.lower().split())


def find(data: str | Mapping[str, float], setting: str) -> list[DataSource]:
    """Return the files and data sets that a setting names. Raises InputError."""
    weights = {data: 1} if isinstance(data, str) else data
    return [_source(name, weight) for given, weight in weights.items() for name in _expand(given, setting)]


def read(
    source: DataSource, prompt_columns: Collection[str], encoding: str | None, warn: Callable[[str], None]
) -> Numbered:
    """Yield a source's rows. A table's header is the line with one of the prompt columns. Raises InputError."""
    path = Path(source.name)
    try:
        if source.dataset is not None:
            yield from enumerate(hub.rows_of(source.dataset, source.name), 1)
        elif not source.is_text:
            yield from _parquet(path)
        elif source.suffix in (".csv", ".tsv"):
            yield from _table(_lines(path, encoding, warn), path, prompt_columns, warn)
        elif source.suffix == ".txt":
            numbered = enumerate(_lines(path, encoding, warn), 1)
            yield from ((number, line.rstrip("\n")) for number, line in numbered if line.strip())
        else:
            yield from _json(_lines(path, encoding, warn), path)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{source.name} cannot be read: {summarize(error)}") from None
    except MemoryError:
        raise InputError(f"{source.name} has a row or a block that does not fit in memory. Save it as JSONL.") from None


def _expand(name: str, setting: str) -> list[str]:
    if name.startswith("<"):
        raise InputError(f"{setting} was passed from Python, so it is not on disk. Name a file.")
    if name.startswith("hf:") or os.path.exists(name):
        return [name]
    if found := sorted(glob.glob(name, recursive=True)):
        return found
    hint = did_you_mean(Path(name).name, map(os.path.basename, glob.glob(f"{glob.escape(os.path.dirname(name))}/*.*")))
    raise InputError(f'{setting}: {name} does not exist.{hint} A data set on the hub is written "hf:owner/name".')


def _source(name: str, weight: float) -> DataSource:
    if name.startswith("hf:") or os.path.isdir(name):
        return DataSource(name, weight, hub.open_dataset(name))
    if not os.path.isfile(name):
        raise InputError(f"{name} is not a file. Give a JSONL, JSON, Parquet, CSV, TSV or text file.")
    return DataSource(name, weight)


def _parquet(path: Path) -> Numbered:
    import pyarrow.parquet as pq

    file, first = pq.ParquetFile(path), 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):  # its size is known before it is read
        if group.total_byte_size > LONGEST_ROW * max(group.num_rows, 1):
            place = f"row {first}" if group.num_rows == 1 else f"one of the {group.num_rows} rows from row {first} on"
            raise InputError(f"{path}, {place}, is over {LONGEST_ROW >> 20} MB. Remove or shorten it.")
        first += group.num_rows
    batches = file.iter_batches(1024, use_threads=False)
    yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _lines(path: Path, encoding: str | None, warn: Callable[[str], None]) -> Iterator[str]:
    lines = read_lines(path, longest=LONGEST_ROW, warn=warn, fix=_ENCODING_FIX, encoding=encoding)
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST_ROW:
            raise InputError(f"{path}, line {number}, is over {LONGEST_ROW >> 20} MB. Put one row on a line.")
        yield line


def _json(lines: Iterator[str], path: Path) -> Numbered:
    """The content, not the name, tells JSON lines from one array."""
    numbered = itertools.dropwhile(lambda entry: not entry[1].strip(), enumerate(lines, 1))
    for first, line in numbered:
        if not line.lstrip().startswith("["):
            for number, text in itertools.chain([(first, line)], numbered):
                if text.strip():
                    yield number, _json_line(text, number, path)
            return
        pieces, size = [line], 0
        for _, text in numbered:
            pieces.append(text)
            if (size := size + len(text)) > LARGEST_ARRAY:
                raise InputError(f"{path} is one JSON array of over {LARGEST_ARRAY >> 20} MB. Save it as JSONL.")
        yield from _json_array("".join(pieces), first, path)


def _json_line(text: str, line: int, path: Path) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(error, line, path) from None


def _json_array(text: str, line: int, path: Path) -> Numbered:
    """Have the standard library's array parser find where each row starts, so that a row keeps its line's number."""
    decode = json.JSONDecoder().raw_decode
    text = re.sub(r",\s*\]\s*\Z", "]", text)  # people leave a comma after the last row
    try:
        starts, end = json.decoder.JSONArray(  # type: ignore[attr-defined]
            (text, text.index("[") + 1), lambda text, start: (start, decode(text, start)[1])
        )
    except (ValueError, RecursionError) as error:
        raise _not_json(error, line + getattr(error, "lineno", 1) - 1, path) from None
    if text[end:].strip():
        raise InputError(f"{path} goes on after its array. Give one array of rows, or one object on each line.")
    for previous, start in itertools.pairwise([0, *starts]):
        line += text.count("\n", previous, start)
        yield line, decode(text, start)[0]


def _not_json(error: Exception, line: int, path: Path) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{path}, line {line}, is nested too deeply.")
    cause = error.msg if isinstance(error, json.JSONDecodeError) else error
    return InputError(
        f"{path}, line {line}, is not valid JSON ({cause}). Give one whole object on each line, or one array of them."
    )


def _table(lines: Iterator[str], path: Path, prompt_columns: Collection[str], warn: Callable[[str], None]) -> Numbered:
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
        if len(names) > 1 and [column_name(cell) for cell in cells] == [column_name(name) for name in names]:
            warn(f"{path}, line {number}, repeats the header, and is read as a row. Remove it.")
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
    """Return the messages in a cell, written as JSON or, as pandas does, as Python. Any other cell is text."""
    if re.match(r'\s*\[\s*\{\s*"(role|content)"', cell):
        return json.loads(cell)
    if re.match(r"\s*\[\s*\{\s*'(role|content)'", cell):
        try:
            return ast.literal_eval(cell.strip())
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise ValueError("its messages are neither JSON nor a Python list. Write them with json.dumps") from None
    return cell
