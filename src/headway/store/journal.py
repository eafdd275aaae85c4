"""episodes/: one Parquet file a step, one row a group, so that a prompt is stored once."""

from __future__ import annotations

import contextlib
import json
import math
import re
import zlib
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headway.core.progress import tick
from headway.core.types import Group, Part, Plan, Position, Reply, Round, Score, Task
from headway.store import files

_EPISODE = pa.struct(
    [
        ("text", pa.string()),
        ("token_ids", pa.list_(pa.int32())),
        ("trained", pa.list_(pa.bool_())),
        ("sampler_logprobs", pa.list_(pa.float32())),
        ("finish", pa.string()),
        ("reward", pa.float64()),
        ("rewards", pa.map_(pa.string(), pa.float64())),
        ("token_rewards", pa.list_(pa.float64())),
        ("failure", pa.string()),
        ("extras", pa.string()),  # JSON
        ("messages", pa.string()),  # JSON, for an episode with turns
        ("sequences", pa.list_(pa.struct([("length", pa.int32()), ("after_prompt", pa.bool_())]))),
    ]
)
_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("group", pa.int32()),
        ("row", pa.int64()),
        ("prompt", pa.string()),  # JSON: a string or a list of messages
        ("prompt_ids", pa.list_(pa.int32())),
        ("version", pa.int64()),
        ("used", pa.bool_()),
        ("episodes", pa.list_(_EPISODE)),
    ]
)
_DAMAGE = (OSError, ValueError, KeyError, TypeError, pa.ArrowException)


class Journal:
    def __init__(self, run: Path) -> None:
        self._folder = run / "episodes"
        self._size: int | None = None  # counted at the first trim, then kept up to date
        self._whole: deque[Path] = deque()  # oldest first
        self._thinned: deque[Path] = deque()

    def path(self, step: int, held_out: bool = False) -> Path:
        return self._folder / f"{'eval' if held_out else 'step'}-{step:06}.parquet"

    def steps(self, held_out: bool = False) -> list[int]:
        return sorted(map(_step, self._folder.glob(f"{'eval' if held_out else 'step'}-*.parquet")))

    def write(self, step: int, groups: list[Group], plan: Plan | None = None) -> None:
        """Write a step's groups whole. Without a plan they are an evaluation's."""
        table = pa.Table.from_pylist([_row(step, number, group) for number, group in enumerate(groups)], _SCHEMA)
        if plan is not None:
            text = json.dumps(asdict(plan)).encode()
            table = table.replace_schema_metadata({"plan": text, "plan_crc": str(zlib.crc32(text))})
        path = self.path(step, held_out=plan is None)
        size = _store(path, table)
        if self._size is not None and step > 0 and path not in self._whole:
            self._size += size
            self._whole.append(path)

    def groups(self, step: int, held_out: bool = False) -> list[Group]:
        return [_group(row) for row in _load(self.path(step, held_out)).to_pylist()]

    def first_evaluation(self, before: float = math.inf) -> list[Group]:
        """Return the groups of the earliest evaluation that can be read, which is that of step 0 unless it is lost."""
        for step in self.steps(held_out=True):
            with contextlib.suppress(*_DAMAGE):
                return self.groups(step, held_out=True) if step < before else []
        return []

    def replay(self, step: int) -> Round | None:
        """Return a step as it was written, or None if it is missing, thinned or damaged."""
        try:
            table = _load(self.path(step))
            text = table.schema.metadata[b"plan"]
            if zlib.crc32(text) != int(table.schema.metadata[b"plan_crc"]):
                return None
            plan = json.loads(text)
            plan["position"] = Position(**plan["position"])
            return Round(Plan(**plan), [_group(row) for row in table.to_pylist()])
        except _DAMAGE:
            return None

    def set_aside_from(self, first: int) -> None:
        """Move steps that will be sampled again out of the way, without deleting them."""
        for step in self.steps():
            if step >= first:
                self.path(step).replace(self._folder / f"unusable-step-{step:06}")
        self._size = None

    def trim(self, limit: float, needed_after: int) -> None:
        """Get under the limit: thin old steps to one group, then drop them. Later steps stay whole, whatever."""
        if self._size is None:
            self._size = self._take_stock()
        while self._size > limit and self._whole and _step(self._whole[0]) <= needed_after:
            path = self._whole.popleft()
            try:
                before, first = path.stat().st_size, _load(path).slice(0, 1).replace_schema_metadata({"thinned": "1"})
            except _DAMAGE:
                continue
            self._size += _store(path, first) - before
            self._thinned.append(path)
        while self._size > limit and self._thinned:
            path = self._thinned.popleft()
            if path.exists():
                self._size -= path.stat().st_size
                path.unlink()

    def _take_stock(self) -> int:
        paths = sorted((path for path in self._folder.glob("*-*.parquet") if _step(path) > 0), key=_step)
        self._whole, self._thinned = deque(paths), deque()  # thinning a thinned file again is harmless
        return sum(path.stat().st_size for path in paths)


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


def _row(step: int, number: int, group: Group) -> dict[str, Any]:
    episodes = [
        {
            "text": text,
            "token_ids": reply.ids,
            "trained": reply.sampled,
            "sampler_logprobs": reply.logprobs,
            "finish": reply.finish,
            "reward": score.total,
            "rewards": list(score.parts.items()),
            "token_rewards": score.per_token,
            "failure": score.failure,
            "extras": json.dumps(score.extras),
            "messages": None if reply.messages is None else json.dumps(reply.messages),
            "sequences": [part._asdict() for part in reply.parts],
        }
        for reply, text, score in zip(group.replies, group.texts, group.scores, strict=True)
    ]
    task = group.task
    tick()
    return {
        "step": step,
        "group": number,
        "row": task.row,
        "prompt": json.dumps(task.prompt, ensure_ascii=False, default=str),
        "prompt_ids": task.prompt_ids,
        "version": group.version,
        "used": group.used,
        "episodes": episodes,
    }


def _group(row: dict[str, Any]) -> Group:
    episodes = row["episodes"]
    prompt_ids = np.array(row["prompt_ids"], np.int32)
    return Group(
        task=Task(row=row["row"], prompt=json.loads(row["prompt"]), prompt_ids=prompt_ids, columns={}),
        replies=[
            Reply(
                ids=np.array(episode["token_ids"], np.int32),
                sampled=np.array(episode["trained"], np.bool_),
                logprobs=np.array(episode["sampler_logprobs"], np.float32),
                finish=episode["finish"],
                parts=tuple(Part(**part) for part in episode["sequences"]),
                messages=json.loads(episode["messages"] or "null"),
            )
            for episode in episodes
        ],
        texts=[episode["text"] for episode in episodes],
        scores=[
            Score(
                total=episode["reward"],
                parts=dict(episode["rewards"]),
                per_token=None if episode["token_rewards"] is None else np.array(episode["token_rewards"]),
                failure=episode["failure"],
                extras=json.loads(episode["extras"]),
            )
            for episode in episodes
        ],
        version=row["version"],
        used=row["used"],
    )
