"""The `data` setting: files, rows from Python, or a Dataset."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from headway.config.python_rows import with_plain_pictures
from headway.utils.pickled_value import wrap


def _as_data(value: object) -> object:
    """Validate a data setting. Return a path, a dict of files with weights, a Dataset or a list of rows."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and value and all(type(x) in (int, float) and 0 < x <= 1000 for x in value.values()):
        return {os.fspath(name): weight for name, weight in value.items()}
    if isinstance(value, list | tuple) and any(isinstance(row, os.PathLike) for row in value):
        raise ValueError("give either files or rows, not both")
    if isinstance(value, Mapping):
        raise ValueError(
            f"give one split, or files with weights from 0 to 1000, not a mapping (this one has {list(value)[:5]})"
        )
    if isinstance(value, Iterable) and hasattr(value, "__len__"):
        return value if hasattr(value, "column_names") else _records(value)
    raise ValueError(f"give a file, a list of rows or a datasets.Dataset, not a {type(value).__name__}")


def _records(rows: Any) -> list[object]:
    records = rows.to_dict("records") if hasattr(rows, "iterrows") else rows
    return [_record(row, f"data[{number}]") for number, row in enumerate(records)]


def _record(row: object, where: str) -> object:
    if isinstance(row, Mapping):
        return {str(column): wrap(with_plain_pictures(str(column), value, where)) for column, value in row.items()}
    return wrap(with_plain_pictures("", row, where))


Data = Annotated[
    Any,
    PlainValidator(_as_data),
    PlainSerializer(lambda data: data if isinstance(data, str | dict) else f"<{len(data)} rows from Python>"),
]
