"""evaluations/: what `headway eval` has measured, a file for each evaluation.

A file's first line is its `EvalRecord` as JSON, without the replies. Each further line is one prompt with its replies.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from headway.store import files
from headway.store.checkpoints import MANIFEST, Checkpoints
from headway.utils.progress import tick
from headway.utils.text import REDACTED, known_secrets

_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)  # what reading a bad file may raise


@dataclass(frozen=True, slots=True, kw_only=True)
class EvalRecord:
    """One evaluation, with what it was of."""

    key: str  # a hash of the weights, prompts, reward code and settings
    yardstick: str  # a hash of just the rows and the reward code, which both sides of a comparison share
    step: int | None  # of the run, where 0 is its starting model; None for other weights that it was compared with
    model: str  # the name of the model, or of the base under a checkpoint
    weights: str | None  # `weights_of` the checkpoint, if there was one
    time: float  # when it ended, in seconds since 1970
    data: Mapping[str, str]  # where each set's rows came from
    rewards: list[str]  # their names
    overrides: list[str]  # the settings that the user laid over the run's
    result: Mapping[str, Any]  # what `headway.evaluate` returned

    @property
    def name(self) -> str:
        return f"{'other' if self.step is None else f'step-{self.step}'}-{self.key}.jsonl"


class Evaluations:
    """The kept evaluations of one run. A file that is damaged counts as absent."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._folder = run / "evaluations"

    def path(self, record: EvalRecord) -> Path:
        return self._folder / record.name

    def write(self, record: EvalRecord) -> None:
        """Keep a record atomically, without its secrets, in place of an earlier one with its key. Raises OSError."""
        summary = {name: value for name, value in record.result.items() if name != "replies"}
        replies = record.result["replies"]
        head = {field.name: getattr(record, field.name) for field in fields(record)}
        head |= {"result": summary, "lines": len(replies)}
        secrets = sorted(known_secrets(), key=len, reverse=True)
        lines = []
        for value in (head, *replies):
            lines.append(json.dumps(_without(secrets, value), default=str) + "\n")
            tick()
        self._folder.mkdir(exist_ok=True)
        files.replace_file(self.path(record), "".join(lines).encode())

    def all(self) -> list[EvalRecord]:
        """Return every record, oldest first. Their results have no `replies`."""
        records = (_read(path, with_replies=False) for path in self._folder.glob("*-*.jsonl"))
        return sorted(filter(None, records), key=lambda record: record.time)

    def of_step(self, step: int) -> list[EvalRecord]:
        """Return those of the weights that this step's checkpoint now holds, or for 0 of the starting model.

        A step that was trained anew after damage has other weights, so its earlier records are left out.
        """
        weights = weights_of(Checkpoints(self._run).path(step)) if step else None
        return [record for record in self.all() if (record.step, record.weights) == (step, weights)]

    def find(self, key: str) -> EvalRecord | None:
        """Return the record with this key, with its `replies`."""
        records = (_read(path, with_replies=True) for path in self._folder.glob(f"*-{key}.jsonl"))
        return next((record for record in records if record and record.key == key), None)


def weights_of(checkpoint: Path) -> str | None:
    """Return a hash of a checkpoint's checksums, or None if it has none."""
    checksums = (files.read_json(checkpoint / MANIFEST) or {}).get("files")
    return digest(checksums) if checksums else None


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _read(path: Path, *, with_replies: bool) -> EvalRecord | None:
    try:
        with path.open("rb") as file:
            head = json.loads(file.readline())
            record = EvalRecord(**{field.name: head[field.name] for field in fields(EvalRecord)})
            record = replace(record, time=float(record.time), result=dict(record.result))
            tick()
            if not with_replies:
                return record
            replies = [json.loads(line) for line in file]
        return replace(record, result={**record.result, "replies": replies}) if len(replies) == head["lines"] else None
    except _DAMAGE:
        return None


def _without(secrets: list[str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without(secrets, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without(secrets, inner) for inner in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, REDACTED)
    return value
