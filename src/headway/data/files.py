"""Read rows from JSON, Parquet, CSV and text files as people save them. Each comes with its line or row number."""

from __future__ import annotations

import ast
import contextlib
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
from typing import Any, NamedTuple

from headway.data import hub, messages
from headway.errors import InputError, did_you_mean
from headway.utils.encoding import read_lines
from headway.utils.text import shorten, summarize

LONGEST_ROW = 64 << 20
LARGEST_ARRAY = 256 << 20  # a JSON array is read whole
_BATCH_ROWS = 1024
_BATCH_BYTES = 16 << 20  # of a Parquet file, read at once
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
    def folder(self) -> Path:
        """Where the relative paths in its rows begin."""
        return Path() if self.name.startswith("hf:") else Path(self.name).parent

    @property
    def stamp(self) -> str | None:
        """Something that changes whenever the rows may have, or None if they are only in memory."""
        paths = [self.name] if self.dataset is None else [file["filename"] for file in self.dataset.cache_files]
        stats = [os.stat(path) for path in paths]
        marks = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        return repr((self.name, self.weight, marks)) if marks else None


def column_name(header: str) -> str:
    """Return a table's header as a column name: "Final Answer" becomes "final_answer"."""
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
    """Return the name itself, or the files that it matches as a glob pattern. Raises InputError."""
    if name.startswith("<"):
        raise InputError(f"{setting} was passed from Python, so it is not on disk. Name a file.")
    if name.startswith("hf:") or os.path.exists(name):
        return [name]
    if found := sorted(glob.glob(name, recursive=True)):
        return found
    neighbours = glob.glob(f"{glob.escape(os.path.dirname(name))}/*.*")
    hint = did_you_mean(Path(name).name, map(os.path.basename, neighbours))
    raise InputError(f'{setting}: {name} does not exist.{hint} A data set on the hub is written "hf:owner/name".')


def _source(name: str, weight: float) -> DataSource:
    if name.startswith("hf:") or os.path.isdir(name):
        return DataSource(name, weight, hub.open_dataset(name))
    if not os.path.isfile(name):
        raise InputError(f"{name} is not a file. Give a JSONL, JSON, Parquet, CSV, TSV or text file.")
    return DataSource(name, weight)


def _parquet(path: Path) -> Numbered:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)  # or it would hold a whole row group
    row_bytes = 1
    first = 1  # the number of a row group's first row
    for group in map(file.metadata.row_group, range(file.num_row_groups)):  # its size is known before it is read
        if group.total_byte_size > LONGEST_ROW * max(group.num_rows, 1):
            place = f"row {first}" if group.num_rows == 1 else f"one of the {group.num_rows} rows from row {first} on"
            raise InputError(f"{path}, {place}, is over {LONGEST_ROW >> 20} MB. Remove or shorten it.")
        first += group.num_rows
        row_bytes = max(row_bytes, group.total_byte_size // max(group.num_rows, 1))
    batches = file.iter_batches(min(_BATCH_ROWS, _BATCH_BYTES // row_bytes + 1), use_threads=False)
    yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _lines(path: Path, encoding: str | None, warn: Callable[[str], None]) -> Iterator[str]:
    lines = read_lines(path, longest=LONGEST_ROW, warn=warn, fix=_ENCODING_FIX, encoding=encoding)
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST_ROW:
            raise InputError(f"{path}, line {number}, is over {LONGEST_ROW >> 20} MB. Put one row on a line.")
        yield line


def _json(lines: Iterator[str], path: Path) -> Numbered:
    """Yield the rows of JSON lines, or of one JSON array. The content, not the file's name, tells which it is."""
    numbered = itertools.dropwhile(lambda entry: not entry[1].strip(), enumerate(lines, 1))
    first = next(numbered, None)
    if first is None:
        return
    first_number, first_line = first
    if not first_line.lstrip().startswith("["):
        for number, text in itertools.chain([first], numbered):
            if text.strip():
                yield number, _json_line(text, number, path)
        return
    pieces = [first_line]
    size = 0
    for _, text in numbered:
        pieces.append(text)
        size += len(text)
        if size > LARGEST_ARRAY:
            raise InputError(f"{path} is one JSON array of over {LARGEST_ARRAY >> 20} MB. Save it as JSONL.")
    yield from _json_array("".join(pieces), first_number, path)


def _json_line(text: str, line: int, path: Path) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(error, line, path) from None


def _json_array(text: str, line: int, path: Path) -> Numbered:
    """Yield the rows of a JSON array that begins on this line.

    The standard library's array parser finds where each row starts, so that a row keeps its line's number.
    """
    decode = json.JSONDecoder().raw_decode

    def start_and_end(text: str, start: int) -> tuple[int, int]:
        """Stand in for the parser of a value, so that the array holds each row's offset rather than the row."""
        _, end = decode(text, start)
        return start, end

    text = re.sub(r",\s*\]\s*\Z", "]", text)  # people leave a comma after the last row
    try:
        after_bracket = text.index("[") + 1
        starts, end = json.decoder.JSONArray((text, after_bracket), start_and_end)  # type: ignore[attr-defined]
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
    """Yield the rows of a CSV or TSV file. Every value stays text, so that 007 is not 7."""
    csv.field_size_limit(LONGEST_ROW)
    top = list(itertools.islice(lines, _TITLE_LINES))
    if not any(map(str.strip, top)):
        raise InputError(f"{path} is empty. Give a header, and a row for each prompt.")
    skipped, delimiter, names = _header(top, path, prompt_columns)
    header = top[skipped - 1]
    delimiters = header.count(delimiter)
    spaced = delimiters > 0 and header.count(f"{delimiter} ") == delimiters  # "a, b", as people type them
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
        if not any(map(str.strip, cells)):
            continue
        missing = [name for name in names[len(cells) :] if name]
        if missing:
            raise InputError(f'{path}, line {number}, has no cell for "{missing[0]}". Add one, even if it is empty.')
        row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        pictures = {"images": _paths(row["images"])} if "images" in row else {}
        yield number, row | pictures | {name: _messages(row[name]) for name in row.keys() & prompt_columns}


class _Header(NamedTuple):
    """One way to read a line as a table's header."""

    number: int  # of the line, and so how many lines precede the rows
    delimiter: str
    names: list[str]


def _header(top: list[str], path: Path, prompt_columns: Collection[str]) -> _Header:
    """Find the header among a table's first lines, since a title may stand above it. Raises InputError."""
    spelling = {column_name(name): name for name in prompt_columns}
    candidates = []
    for number, line in enumerate(top, 1):
        if len(line) >= 100_000:
            continue
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [spelling.get(name, name) for name in map(column_name, cells)]
            candidates.append(_Header(number, delimiter, names))

    with_prompt = [candidate for candidate in candidates if set(candidate.names) & set(prompt_columns)]
    if not with_prompt:
        first_two_lines = candidates[:8]
        likeliest: list[str] = max((candidate.names for candidate in first_two_lines), key=len, default=[])
        columns = ", ".join(likeliest)
        raise InputError(
            f'{path} has no column "{next(iter(prompt_columns))}". Its columns are: {shorten(columns, 300)}. '
            "Name the one to use with prompt_column."
        )
    # Prefer a header of several columns, and then the earliest.
    header = min(with_prompt, key=lambda candidate: (len(candidate.names) == 1, candidate.number))
    names = header.names
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f'{path}, line {header.number}, has two columns called "{twice}". Rename one.')
    return header


def _paths(cell: str) -> object:
    """Return the pictures that a cell lists, as JSON or as Python. Any other cell is text."""
    if cell.lstrip().startswith("["):
        with contextlib.suppress(SyntaxError, ValueError, MemoryError, RecursionError):
            listed = json.loads(cell) if cell.lstrip("[ ").startswith('"') else ast.literal_eval(cell.strip())
            if messages.is_media(listed):
                return listed
    return cell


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
