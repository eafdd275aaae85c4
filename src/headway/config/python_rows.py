"""Turn the pictures in rows from Python into paths and data URLs, which the controller can read as plain data."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

_PICTURE_COLUMNS = ("image", "images")


def with_plain_pictures(column: str, value: Any) -> Any:
    """Return a column's value with a string for each of its pictures. Raises ValueError for a damaged PIL image.

    Pictures lie in `image`, in `images` and in the parts of messages. Any other value is returned as it is.
    """
    if column in _PICTURE_COLUMNS:
        return _plain(value)
    if not _is_list(value) or not any(_has_parts(message) for message in value):
        return value
    return [message | {"content": _plain(message["content"])} if _has_parts(message) else message for message in value]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (getattr(value, "dtype", None) == "object" and value.ndim == 1)


def _has_parts(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and _is_list(message.get("content"))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if _is_list(value):
        return [_plain(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return Path(value).expanduser().absolute().as_uri()
    pil = sys.modules.get("PIL.Image")
    is_image = pil is not None and isinstance(value, pil.Image)
    if not (is_image or isinstance(value, bytes | bytearray)):
        return value
    from headway.picture import data_url, png_of

    if not is_image:
        return data_url(value, "unknown")
    try:
        if getattr(value, "tile", None) and getattr(value, "filename", "") and value.tell() == 0:  # not decoded yet
            return Path(value.filename).absolute().as_uri()
        return data_url(png_of(value), "png")
    except Exception as error:
        raise ValueError(f"its picture is damaged ({error}). Replace it") from None
