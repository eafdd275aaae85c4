"""The `data` setting: files, rows from Python, a Dataset, or a stream."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from headway.config import reasoning_gym
from headway.config.functions import Function
from headway.config.python_rows import plain_row, records_of
from headway.config.streams import Stream, is_stream, names_stream


def _as_data(value: object) -> object:
    """Validate a data setting. Return a path, a dict of files with weights, a Dataset, rows or a Stream."""
    if isinstance(value, Stream):
        return value
    if isinstance(value, str) and names_stream(value):
        if value.startswith(reasoning_gym.PREFIX):
            reasoning_gym.GymTask.parse(value)
        return Stream(Function(value))
    if is_stream(value):
        return Stream.of(value)
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and value and all(type(x) in (int, float) and 0 < x <= 1000 for x in value.values()):
        if stream := next((name for name in value if isinstance(name, str) and names_stream(name)), None):
            raise ValueError(f"the stream {stream} cannot be one of several sources. Mix the rows in its function")
        return {os.fspath(name): weight for name, weight in value.items()}
    if isinstance(value, list | tuple) and any(isinstance(row, os.PathLike) for row in value):
        raise ValueError("give either files or rows, not both")
    if isinstance(value, Mapping):
        raise ValueError(
            f"give one split, or files with weights from 0 to 1000, not a mapping (this one has {list(value)[:5]})"
        )
    if isinstance(value, Iterable) and hasattr(value, "__len__"):
        return value if hasattr(value, "column_names") else _records(value)
    raise ValueError(f"give a file, a list of rows, a datasets.Dataset or a generator, not a {type(value).__name__}")


def _records(rows: Any) -> list[object]:
    return [plain_row(row, f"data[{number}]") for number, row in enumerate(records_of(rows))]


def _stored(data: Any) -> object:
    if isinstance(data, Stream):
        return data.stored
    return data if isinstance(data, str | dict) else f"<{len(data)} rows from Python>"


Data = Annotated[Any, PlainValidator(_as_data), PlainSerializer(_stored)]
