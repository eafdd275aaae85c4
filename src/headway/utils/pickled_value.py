"""Carry a row's Python objects to the rewards without the controller ever opening them."""

from __future__ import annotations

import pickle
import re
from dataclasses import dataclass
from typing import Any

from headway.utils import pickling
from headway.utils.text import summarize

_SCALARS = (str, int, float, bool, type(None))


@dataclass(frozen=True, slots=True)
class PickledValue:
    """A Python object from a row, kept as a pickle until a user-code worker opens it."""

    pickled: bytes
    description: str  # the same for the same content in any process

    def __str__(self) -> str:
        return self.description


def wrap(value: Any) -> object:
    """Return plain data as it is, and anything else as a PickledValue. Raises ValueError."""
    if type(value).__module__ == "numpy" and (value.ndim == 0 or value.dtype == object):
        value = value.tolist()  # as pandas hands over numbers and lists of messages
    if isinstance(value, PickledValue) or _is_plain(value):
        return value
    try:
        pickled = pickling.dumps(value)
    except Exception as error:
        raise ValueError(f"a row holds something that cannot be sent to another process: {summarize(error)}") from None
    return PickledValue(pickled, _describe(value))


def unwrap(value: object) -> object:
    return pickle.loads(value.pickled) if isinstance(value, PickledValue) else value


def _describe(value: Any) -> str:
    """Return a repr without what differs between processes: the order of a set, and memory addresses."""
    if isinstance(value, set | frozenset):
        value = sorted(map(repr, value))
    elif hasattr(value, "tolist"):
        value = value.tolist()
    return re.sub(r" at 0x\w+", "", repr(value))


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(inner) for key, inner in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS
