"""episodes/: one Parquet file a step, kept under a limit on their size."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from headway.store import files, journal_rows
from headway.store.causes import without_values
from headway.types import DataCursor, Group, RolloutBatch, StepMetadata
from headway.utils.progress import tick

DAMAGE = (OSError, ValueError, KeyError, TypeError, pa.ArrowException)  # what reading a bad file may raise


@dataclass(frozen=True, slots=True, kw_only=True)
class Excerpt:
    """A step for a reader who may want only a few of its groups."""

    groups: Iterator[tuple[int, Group]]  # with their numbers, failures first; each is decoded when it is asked for
    kept: int  # groups in the file
    sampled: int | None  # groups before any thinning, if that was recorded
    thinned: bool


class Journal:
    def __init__(self, run: Path) -> None:
        self._folder = run / "episodes"
        self._size: int | None = None  # counted at the first trim, then kept up to date
        self._whole: dict[Path, int] = {}  # with their sizes; all three are oldest first
        self._thinned: deque[Path] = deque()
        self._thinned_failures: deque[Path] = deque()

    def path(self, step: int, held_out: bool = False) -> Path:
        return self._folder / f"{'eval' if held_out else 'step'}-{step:06}.parquet"

    def steps(self, held_out: bool = False) -> list[int]:
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        pattern = re.compile(rf"{'eval' if held_out else 'step'}-(\d+)\.parquet")
        return sorted(int(found[1]) for found in map(pattern.fullmatch, names) if found)

    def write(self, step: int, groups: list[Group], plan: StepMetadata | None = None) -> None:
        """Write a step's groups whole. Without a plan they are an evaluation's."""
        table = journal_rows.table_of(step, groups)
        if plan is not None:
            text = json.dumps(asdict(plan)).encode()
            table = table.replace_schema_metadata({"plan": text, "plan_crc": str(zlib.crc32(text))})
        path = self.path(step, held_out=plan is None)
        self._folder.mkdir(exist_ok=True)
        size = _store(path, table)
        if self._size is not None and step > 0:
            self._size += size - self._whole.get(path, 0)
            self._whole[path] = size

    def groups(self, step: int, held_out: bool = False) -> list[Group]:
        return [journal_rows.group_of(row) for row in _load(self.path(step, held_out)).to_pylist()]

    def excerpt(self, step: int, held_out: bool = False) -> Excerpt:
        table = _load(self.path(step, held_out))
        marks = table.schema.metadata or {}
        thinned = b"thinned" in marks
        sampled = int(marks[b"groups"]) if b"groups" in marks else None
        rows = (table.slice(index, 1).to_pylist()[0] for index in _failures_first(journal_rows.failures(table)))
        return Excerpt(
            groups=((row["group"], journal_rows.shown_group(row)) for row in rows),
            kept=len(table),
            sampled=sampled if thinned else len(table),
            thinned=thinned,
        )

    def first_evaluation(self, before: float = math.inf) -> list[Group]:
        """Return the groups of the earliest evaluation that can be read, which is that of step 0 unless it is lost."""
        for step in self.steps(held_out=True):
            with contextlib.suppress(*DAMAGE):
                return self.groups(step, held_out=True) if step < before else []
        return []

    def replay(self, step: int) -> RolloutBatch | None:
        """Return a step as it was written, or None if it is missing, thinned or damaged."""
        try:
            table = _load(self.path(step))
            text = table.schema.metadata[b"plan"]
            if zlib.crc32(text) != int(table.schema.metadata[b"plan_crc"]):
                return None
            plan = json.loads(text)
            plan["position"] = DataCursor(**plan["position"])
            return RolloutBatch(StepMetadata(**plan), [journal_rows.group_of(row) for row in table.to_pylist()])
        except DAMAGE:
            return None

    def set_aside_from(self, first: int) -> None:
        """Move steps that will be sampled again, and their evaluations, out of the way, without deleting them."""
        for held_out in (False, True):
            for step in self.steps(held_out):
                if step >= first:
                    path = self.path(step, held_out)
                    path.replace(path.with_name(f"unusable-{path.stem}"))
        self._size = None

    def trim(self, limit: float, needed_after: int) -> None:
        """Get under the limit: thin old steps to one group, then drop them. Later steps stay whole, whatever.

        A group with a failure is the one kept, and its step is dropped last, since an incident points to it.
        """
        if self._size is None:
            self._size = self._take_stock()
        while self._size > limit and self._whole and _step(path := next(iter(self._whole))) <= needed_after:
            before = self._whole.pop(path)
            tick()
            try:
                thinned, failed = _thinned(path)
            except DAMAGE:
                continue
            if thinned is not None:
                self._size += _store(path, thinned) - before
            (self._thinned_failures if failed else self._thinned).append(path)
        while self._size > limit and (oldest_first := self._thinned or self._thinned_failures):
            path = oldest_first.popleft()
            if path.exists():
                self._size -= path.stat().st_size
                path.unlink()
            tick()

    def _take_stock(self) -> int:
        """Count every file as whole: `trim` finds out which are not, from their footers."""
        paths = sorted((path for path in self._folder.glob("*-*.parquet") if _step(path) > 0), key=_step)
        self._whole = {path: path.stat().st_size for path in paths}
        self._thinned, self._thinned_failures = deque(), deque()
        return sum(self._whole.values())


def _thinned(path: Path) -> tuple[pa.Table | None, bool]:
    """Return a step cut down to one group, or None if it is so already, and whether that group has a failure."""
    marks = pq.read_metadata(path).metadata or {}
    if b"thinned" in marks:
        return None, b"failures" in marks
    table = _load(path)
    failures = journal_rows.failures(table)
    marks = {"thinned": "1", "groups": str(len(table))}
    if any(failures):
        marks["failures"] = "1"
    return table.slice(_failures_first(failures)[0], 1).replace_schema_metadata(marks), any(failures)


def _failures_first(failures: list[list[str]]) -> list[int]:
    """Order the groups: the first to show each sort of failure, then the others that failed, then the rest."""
    seen: set[str] = set()
    ranks = []
    for texts in failures:
        sorts = set(map(without_values, texts))
        ranks.append((sorts <= seen, not sorts))
        seen |= sorts
    return sorted(range(len(failures)), key=ranks.__getitem__)


def _step(path: Path) -> int:
    found = re.fullmatch(r"\w+-(\d+)", path.stem)
    return int(found[1]) if found else 0


def _store(path: Path, table: pa.Table) -> int:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    data = sink.getvalue().to_pybytes()
    files.replace_file(path, data)
    return len(data)


def _load(path: Path) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True).read(use_threads=False)
