"""episodes/: one Parquet file a step, and the pictures that those refer to, kept under a limit on their size.

docs/journal.md describes the format.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headway.store import files, fork, journal_rows
from headway.store.causes import without_values
from headway.store.pictures import PictureStore
from headway.types import DataCursor, Group, RolloutBatch, SkippedPrompt, StepMetadata
from headway.utils.progress import tick

DAMAGE = (OSError, ValueError, KeyError, TypeError, pa.ArrowException)  # what reading a bad file may raise


@dataclass(frozen=True, slots=True, kw_only=True)
class Excerpt:
    """A step for a reader who may want only a few of its groups."""

    groups: Iterator[tuple[int, Group]]  # with their numbers, failures first; each is decoded when it is asked for
    kept: int  # groups in the file
    sampled: int | None  # groups before any thinning, if that was recorded
    thinned: bool
    skipped: list[SkippedPrompt]


class Journal:
    """Stores the scored rollouts of each step and each evaluation, for replay after a restart and for reading.

    `held_out` selects the evaluation after a step instead of the step itself. To save space, an old step may be
    "thinned": cut down to one group. It can then still be shown, but not replayed.
    """

    def __init__(self, run: Path) -> None:
        self._folder = run / "episodes"
        self._pictures = PictureStore(self._folder / "pictures")
        self._size: int | None = None  # without the pictures; counted at the first trim, then kept up to date
        # These three are oldest first.
        self._whole: dict[Path, int] = {}  # files not yet thinned, with their sizes
        self._thinned: deque[Path] = deque()
        self._thinned_failures: deque[Path] = deque()  # thinned files whose one group has a failure

    def path(self, step: int, held_out: bool = False) -> Path:
        return self._folder / f"{'eval' if held_out else 'step'}-{step:06}.parquet"

    def steps(self, held_out: bool = False) -> list[int]:
        """Return the steps that have a file, in ascending order."""
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        pattern = re.compile(rf"{'eval' if held_out else 'step'}-(\d+)\.parquet")
        return sorted(int(found[1]) for found in map(pattern.fullmatch, names) if found)

    def write(self, step: int, groups: list[Group], metadata: StepMetadata | None = None) -> None:
        """Write a step's groups atomically. Without `metadata` they are stored as an evaluation's."""
        table, pictures = journal_rows.table_of(step, groups)
        if metadata is not None:
            text = json.dumps(asdict(metadata)).encode()
            table = table.replace_schema_metadata({"plan": text, "plan_crc": str(zlib.crc32(text))})
        path = self.path(step, held_out=metadata is None)
        self._folder.mkdir(exist_ok=True)
        self._pictures.write(pictures)  # first, so that no entry ever refers to a picture that is not there
        size = _store(path, table)
        if self._size is not None:
            self._pictures.refer(path, [picture.key for picture in pictures])
        if self._size is not None and step > 0:
            self._size += size - self._whole.get(path, 0)
            self._whole[path] = size

    def groups(self, step: int, held_out: bool = False) -> list[Group]:
        """Return a step's groups for reading. A picture whose file is missing or damaged has no data."""
        read = functools.cache(self._pictures.read)
        return [journal_rows.group_of(row, read) for row in read_table(self.path(step, held_out)).to_pylist()]

    def excerpt(self, step: int, held_out: bool = False) -> Excerpt:
        """Return a step's groups for display: decoded lazily, and with the run's secrets redacted from messages."""
        table = read_table(self.path(step, held_out))
        footer = table.schema.metadata or {}
        thinned = b"thinned" in footer
        sampled = int(footer[b"groups"]) if b"groups" in footer else None
        order = _failures_first(journal_rows.failures(table))
        rows = (table.slice(index, 1).to_pylist()[0] for index in order)
        return Excerpt(
            groups=((row["group"], journal_rows.shown_group(row, self._pictures.read)) for row in rows),
            kept=len(table),
            sampled=sampled if thinned else len(table),
            thinned=thinned,
            skipped=_skipped_in(json.loads(footer.get(b"plan", b"{}"))),
        )

    def first_evaluation(self, before: float = math.inf) -> list[Group]:
        """Return the groups of the earliest evaluation that can be read, which is that of step 0 unless it is lost."""
        for step in self.steps(held_out=True):
            with contextlib.suppress(*DAMAGE):
                return self.groups(step, held_out=True) if step < before else []
        return []

    def replay(self, step: int) -> RolloutBatch | None:
        """Return a step as it was written, or None if it is missing, thinned or damaged, or one of its pictures is."""
        try:
            table = read_table(self.path(step))
            text = table.schema.metadata[b"plan"]
            if zlib.crc32(text) != int(table.schema.metadata[b"plan_crc"]):
                return None
            fields = json.loads(text)
            fields["position"] = DataCursor(**fields["position"])
            fields["skipped"] = _skipped_in(fields)
            pictures = {key: self._pictures.read(key) for key in journal_rows.picture_keys(table)}
            if not all(picture.data for picture in pictures.values()):
                return None
            groups = [journal_rows.group_of(row, pictures.__getitem__) for row in table.to_pylist()]
            return RolloutBatch(StepMetadata(**fields), groups)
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
        """Get under `limit` bytes: first thin old steps to one group, then delete them.

        Steps after `needed_after` stay whole, even if the limit is then exceeded. A group with a failure is the one
        kept, and its step is deleted last, since an incident points to it.
        """
        if self._size is None:
            self._size = self._scan()

        while self._size + self._pictures.size > limit and self._whole:
            path = next(iter(self._whole))
            if _step(path) > needed_after:
                break
            size_before = self._whole.pop(path)
            tick()
            try:
                thinned, failed = _thinned(path)
            except DAMAGE:
                continue
            if thinned is not None:
                self._size += _store(path, thinned) - size_before
                self._pictures.refer(path, journal_rows.picture_keys(thinned))
            if failed:
                self._thinned_failures.append(path)
            else:
                self._thinned.append(path)

        for oldest_first in (self._thinned, self._thinned_failures):
            while self._size + self._pictures.size > limit and oldest_first:
                path = oldest_first.popleft()
                if path.exists():
                    self._size -= path.stat().st_size
                    path.unlink()
                self._pictures.refer(path, ())
                tick()

    def _scan(self) -> int:
        """List the files and return their total size. All count as whole until `trim` reads their footers."""
        origin = fork.origin_of(self._folder.parent)
        first = origin.step if origin else 0  # its evaluation is never trimmed, since a judge compares with it
        paths = sorted((path for path in self._folder.glob("*-*.parquet") if _step(path) > first), key=_step)
        self._whole = {path: path.stat().st_size for path in paths}
        self._thinned = deque()
        self._thinned_failures = deque()
        self._scan_pictures()
        return sum(self._whole.values())

    def _scan_pictures(self) -> None:
        """Find which files refer to which pictures, and remove the pictures that none refers to."""
        self._pictures = PictureStore(self._pictures.folder)
        if not self._pictures.folder.is_dir():
            return
        all_read = True
        for pattern in ("*-*.parquet", "unusable-*"):
            for path in self._folder.glob(pattern):
                tick()
                try:
                    with pq.ParquetFile(path, page_checksum_verification=True) as file:
                        keys = journal_rows.picture_keys(file.read(["pictures"], use_threads=False))
                    self._pictures.refer(path, keys)
                except DAMAGE:
                    all_read &= path.name.startswith("unusable-")
        if all_read:  # a file that could not be read this once may need them yet
            self._pictures.remove_orphans()


def _skipped_in(plan: dict[str, Any]) -> list[SkippedPrompt]:
    return [SkippedPrompt(*fields) for fields in plan.get("skipped", ())]


def _thinned(path: Path) -> tuple[pa.Table | None, bool]:
    """Return a step cut down to one group, or None if it is so already, and whether that group has a failure."""
    footer = pq.read_metadata(path).metadata or {}
    if b"thinned" in footer:
        return None, b"failures" in footer
    table = read_table(path)
    failures = journal_rows.failures(table)
    footer = {"thinned": "1", "groups": str(len(table))}
    if any(failures):
        footer["failures"] = "1"
    kept = _failures_first(failures)[0]
    return table.slice(kept, 1).replace_schema_metadata(footer), any(failures)


def _failures_first(failures: list[list[str]]) -> list[int]:
    """Order the groups: the first to show each kind of failure, then the others that failed, then the rest."""
    seen: set[str] = set()
    ranks = []
    for texts in failures:
        kinds = set(map(without_values, texts))
        if not kinds:
            ranks.append(2)
        elif kinds <= seen:
            ranks.append(1)
        else:
            ranks.append(0)
        seen |= kinds
    return sorted(range(len(failures)), key=ranks.__getitem__)


def _step(path: Path) -> int:
    found = re.fullmatch(r"\w+-(\d+)", path.stem)
    return int(found[1]) if found else 0


def _store(path: Path, table: pa.Table) -> int:
    sink = pa.BufferOutputStream()  # dictionaries and statistics would take nearly half the time, and save no room
    pq.write_table(
        table, sink, compression="zstd", write_page_checksum=True, use_dictionary=False, write_statistics=False
    )
    data = sink.getvalue().to_pybytes()
    files.replace_file(path, data)
    return len(data)


def read_table(path: Path) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True).read(use_threads=False)
