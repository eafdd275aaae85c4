"""Turn rows from Python into plain data for the controller: pictures into paths or data URLs, objects into pickles."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from headway.content import PICTURE_COLUMNS
from headway.picture import data_url, png_of
from headway.utils.pickled_value import wrap


def records_of(rows: Any) -> Any:
    """Return something that yields the rows. A DataFrame by itself would yield the names of its columns."""
    return rows.to_dict("records") if hasattr(rows, "iterrows") else rows


def plain_row(row: object, where: str) -> object:
    """Return a row that can be read without running the user's code. Raises ValueError."""
    if isinstance(row, Mapping):
        return {str(column): wrap(with_plain_pictures(str(column), value, where)) for column, value in row.items()}
    return wrap(with_plain_pictures("", row, where))


def with_plain_pictures(column: str, value: Any, row: str) -> Any:
    """Return a column's value with a string for each of its pictures. Raises ValueError, naming the `row`.

    Pictures lie in `image`, in `images` and in the parts of messages. Any other value is returned as it is.
    """
    if column in PICTURE_COLUMNS:
        return _plain(value, row)
    if not _is_list(value) or not any(_has_parts(message) for message in value):
        return value
    return [
        message | {"content": _plain(message["content"], row)} if _has_parts(message) else message for message in value
    ]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (getattr(value, "dtype", None) == "object" and value.ndim == 1)


def _has_parts(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and _is_list(message.get("content"))


def _plain(value: Any, row: str) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner, row) for key, inner in value.items()}
    if _is_list(value):
        return [_plain(inner, row) for inner in value]
    if isinstance(value, os.PathLike):
        return Path(value).expanduser().absolute().as_uri()
    if isinstance(value, bytes | bytearray):
        return data_url(bytes(value), "unknown")
    if not isinstance(value, Image.Image):
        return value
    if value.mode in ("I", "F"):
        raise ValueError(f"the picture in {row} has 32 bits a pixel, whose range is not known. Scale it to 8 or 16")
    try:
        file = getattr(value, "filename", "")
        if file and getattr(value, "tile", None) and value.tell() == 0:  # it is not decoded yet, so it is its file
            return Path(file).absolute().as_uri()
        return data_url(png_of(value), "png")
    except Exception as error:
        raise ValueError(f"the picture in {row} is damaged ({error}). Replace it") from None
