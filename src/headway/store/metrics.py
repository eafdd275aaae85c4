"""metrics.jsonl: one line a step, each step exactly once."""

from __future__ import annotations

import itertools
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from headway.events import Metrics
from headway.store import files

NAME = "metrics.jsonl"
_TAIL = 1 << 13


class Cursor(NamedTuple):
    """How far a reader has got. The checksum, of the bytes just before the offset, shows a rewind since then."""

    offset: int = 0
    checksum: int = 0


class Update(NamedTuple):
    """What `follow` found in the file since a cursor."""

    lines: list[Metrics]
    cursor: Cursor  # after these lines
    from_start: bool  # if so, these lines replace any that the reader has


def read(folder: Path) -> Iterator[Metrics]:
    """Yield the metrics of each step, skipping any line that is half written or damaged."""
    return (line for _, line in _lines(folder / NAME) if line is not None)


def read_from(folder: Path, offset: int) -> tuple[list[Metrics], int]:
    """Return the whole lines from a byte offset on, and the offset of the next."""
    found = [(raw, line) for raw, line in _lines(folder / NAME, offset) if raw.endswith(b"\n")]
    lines = [line for _, line in found if line is not None]
    next_offset = offset + sum(len(raw) for raw, _ in found)
    return lines, next_offset


def follow(folder: Path, cursor: Cursor) -> Update:
    """Return the whole lines after the cursor, or all of them if the file has been rewound since."""
    path = folder / NAME
    if not path.is_file():
        return Update([], Cursor(), from_start=True)
    with path.open("rb") as file:
        start = cursor.offset if _cursor_at(file, cursor.offset) == cursor else 0
        file.seek(start)
        ended = list(itertools.takewhile(lambda raw: raw.endswith(b"\n"), file))  # the last may be half written
        lines = [line for line in map(_parse, ended) if line is not None]
        end = start + sum(map(len, ended))
        return Update(lines, _cursor_at(file, end), from_start=start == 0)


def last_step(folder: Path) -> int:
    """Return the newest step, reading no more of the file's end than it takes to find a whole line."""
    path = folder / NAME
    reach = _TAIL
    size = path.stat().st_size if path.is_file() else 0
    while True:
        tail, _ = read_from(folder, max(0, size - reach))
        if tail or reach >= size:
            return max((line["step"] for line in tail), default=0)
        reach *= 8


def merit(line: Metrics) -> float | None:
    """Return the evaluation score by which the "best" step is chosen, or None if this step has none.

    A judge's scores are relative, so with a judge it is the win rate. With no rewards it is minus the held-out loss.
    """
    if "eval_reward" not in line and line.get("eval_loss") is not None:
        return -float(line["eval_loss"])
    return line.get("eval_win_rate", line.get("eval_reward"))


class MetricsLog:
    """Appends to metrics.jsonl, and keeps track of the newest and the best step.

    Opening it cuts off a half-written last line, which the replay of its step writes again.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self.last = -1  # the newest step written
        self.best: int | None = None  # the trained step that evaluated best
        self._best_reward = -math.inf
        self.rewind()

    def rewind(self, step: float = math.inf) -> None:
        """Move every line after the step, and any that is damaged or out of order, to metrics.dropped."""
        self.last = -1
        self.best = None
        self._best_reward = -math.inf
        kept, dropped = [], []
        for raw, line in _lines(self._path):
            if line is not None and self.last < line["step"] <= step:
                kept.append(raw)
                self._note(line)
            else:
                dropped.append(raw)
        if dropped:
            with self._path.with_name("metrics.dropped").open("ab") as file:
                file.writelines(raw.removesuffix(b"\n") + b"\n" for raw in dropped)
            files.replace_file(self._path, b"".join(kept))

    def append(self, line: Metrics) -> None:
        """Write a step's line through to the disk. NaN and infinity are stored as null."""
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
        with self._path.open("ab") as file:
            file.write(json.dumps(finite).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._note(finite)

    def _note(self, line: Metrics) -> None:
        self.last = line["step"]
        reward = merit(line)
        if self.last > 0 and reward is not None and reward >= self._best_reward:
            self.best = self.last
            self._best_reward = reward


def _lines(path: Path, offset: int = 0) -> Iterator[tuple[bytes, Metrics | None]]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for raw in file:
            yield raw, _parse(raw)


def _parse(raw: bytes) -> Metrics | None:
    try:
        line = json.loads(raw)
    except ValueError:
        return None
    whole = raw.endswith(b"\n") and isinstance(line, dict) and isinstance(line.get("step"), int)
    return line if whole else None


def _cursor_at(file: BinaryIO, offset: int) -> Cursor:
    start = max(0, offset - _TAIL)
    file.seek(start)
    return Cursor(offset, zlib.crc32(file.read(offset - start)))
