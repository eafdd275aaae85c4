"""What the controller asks of a stream. It passes through the keeper, so this module imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadRows:
    """Asks for rows by their position, which counts on through every pass over the stream. It can be asked again."""

    start: int
    count: int
    keep_from: int = 0  # no earlier row will be asked for again
    first: bool = False  # whether to stop at the end of the first pass, and to keep these rows for good
    skip: bool = False  # whether rows before `start` that have not been read yet may be passed over


@dataclass(frozen=True, slots=True)
class ReadHeldRows:
    """The question to the caller about a stream that it holds. The answer is a pickled `Reading`."""

    key: str
    request: ReadRows
    seconds: float
