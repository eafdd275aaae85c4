"""From whatever a user's function returned to plain numbers, or a Failure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from headway.types import Failure
from headway.utils.text import shorten
from headway.workers.calls import LARGEST_REWARD, Value


def values_of(result: Any, lengths: Sequence[int | None]) -> list[Value] | Failure:
    """Return a Value for each completion, or one Failure if the result does not have that many entries.

    lengths: each completion's number of tokens, as for `value_of`.
    """
    if callable(result) and not hasattr(result, "__iter__"):
        advice = "If it is a factory, remove its **kwargs and give its arguments in the reward's args."
        return Failure(kind="malformed", what="returned a function", pid=os.getpid(), advice=advice)
    items = _listed(result)
    if not isinstance(items, list) or len(items) != len(lengths):
        got = f"{len(items)} values" if isinstance(items, list) else _shown(result)
        return Failure(kind="malformed", what=f"returned {got} for {len(lengths)} completions", pid=os.getpid())
    return [value_of(_listed(item), length) for item, length in zip(items, lengths, strict=True)]


def value_of(item: Any, length: int | None = None) -> Value:
    """Return one completion's entry as a number, None or a Failure. A list of `length` numbers has one a token."""
    if item is None:
        return None
    per_token = isinstance(item, list) and len(item) == length
    entries = item if per_token else [item]
    try:
        numbers = [_number(entry) for entry in entries]
    except (TypeError, ValueError, OverflowError):
        wanted = "rather than a number" if length is None else f"for a completion of {length} tokens"
        return Failure(kind="malformed", what=f"returned {_shown(item)} {wanted}")
    finite = sum(map(abs, numbers)) < LARGEST_REWARD  # false for NaN too
    if not finite:
        return Failure(kind="not-finite", what=f"returned {_shown(item)}")
    return numbers if per_token else numbers[0]


def _number(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError
    return float(value)


def _listed(value: Any) -> Any:
    """Return an array, a tensor or another sequence as plain Python data, and anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    is_sequence = hasattr(value, "__iter__") and not isinstance(value, str | bytes | Mapping | set)
    return list(value) if is_sequence else value


def _shown(value: object) -> str:
    return shorten(repr(value), 80)
