"""Summarize a run as plain JSON for the report page: in full, or only what a live page does not have yet."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from headway.config.settings import flatten
from headway.errors import InputError
from headway.events import Metrics
from headway.run import Run
from headway.store import incident_file, incidents, metrics
from headway.store.causes import Cause
from headway.store.fork import origin_of
from headway.store.journal import Journal
from headway.utils.text import safe

Json = dict[str, Any]

# The cursor in metrics.jsonl (offset, checksum), then checksums of the settings, the kept steps and the incidents.
_SEEN = re.compile(r"(\d{1,15})" + r"-(\d{1,10})" * 4)


class _Stamps(NamedTuple):
    """Checksums of the parts of an overview that are sent again only when they change."""

    settings: int
    kept: int
    incidents: int


def names(runs: Sequence[Run]) -> list[str]:
    """Return the shortest endings of the runs' paths that tell them apart."""
    for depth in range(1, max(len(run.path.parts) for run in runs) + 1):
        found = ["/".join(run.path.parts[-depth:]) for run in runs]
        if len(set(found)) == len(found):
            break
    return [safe(name) for name in found]


def overviews(runs: Sequence[Run], seen: Sequence[str] = ()) -> list[Json]:
    """Return the overview of each run on a page, with where it was forked. `seen` has a value for each, or none."""
    run_names = names(runs)
    found = []
    for run, name, run_seen in zip(runs, run_names, itertools.chain(seen, itertools.repeat("")), strict=False):
        whole = overview(run, name, run_seen)
        fork = _fork(run, runs, run_names)
        step = max(whole["step"], fork["step"] if fork else 0)  # a fork may not have written its first line yet
        found.append(whole | {"fork": fork, "step": step})
    return found


def _fork(run: Run, runs: Sequence[Run], run_names: list[str]) -> Json | None:
    """Return a fork's step, its parent's name, and the parent's place among the runs if it is one of them.

    A parent that is no longer where it was, as when runs are copied to another machine, is known by its folder's name.
    """
    origin = origin_of(run.path)
    if origin is None:
        return None
    others = {number: other.path for number, other in enumerate(runs) if other is not run}
    if os.path.exists(origin.run):
        parents = [number for number, path in others.items() if path.resolve() == origin.run.resolve()]
    else:
        parents = [number for number, path in others.items() if path.name == origin.run.name]
    if len(parents) == 1:
        return {"step": origin.step, "name": run_names[parents[0]], "parent": parents[0]}
    return {"step": origin.step, "name": safe("/".join(origin.run.parts[-2:])), "parent": None}


def overview(run: Run, name: str, seen: str = "") -> Json:
    """Return the run's state, metrics, settings, incidents and kept steps.

    `seen` is the value of that name in an earlier overview. What has not changed since is then left out, and unless
    "from_start" is true the metrics continue the earlier ones. So a poll costs what is new, however long the run.
    """
    cursor, stamps_seen = _parse_seen(seen)
    status = run.status()
    journal = Journal(run.path)
    update = metrics.follow(run.path, cursor)
    settings = _settings(run, status["features"])
    kept = {"train": journal.steps(), "eval": journal.steps(held_out=True)}
    stamps = _Stamps(settings=_stamp(settings), kept=_stamp(kept), incidents=_stamp(_incident_files(run)))
    doing = next((p["doing"] for p in status["processes"] if p["role"] == "controller"), "")
    found = {
        "name": name,
        **{key: status[key] for key in ("state", "step", "steps")},
        "message": safe(status["message"] or doing),
        "metrics": _columns([_without_sets(line) for line in update.lines]),
        "sets": _columns([{"step": line["step"], **sets} for line in update.lines if (sets := _of_sets(line))]),
        "from_start": update.from_start,
        "seen": "-".join(map(str, (*update.cursor, *stamps))),
    }
    if stamps.settings != stamps_seen.settings:
        found["settings"] = settings
    if stamps.kept != stamps_seen.kept:
        found["kept"] = kept
    if stamps.incidents != stamps_seen.incidents:
        found["incidents"] = _incidents(run)
    return found


def _parse_seen(seen: str) -> tuple[metrics.Cursor, _Stamps]:
    """Return what the page already has. If `seen` is empty or malformed, it has nothing."""
    match = _SEEN.fullmatch(seen)
    if not match:
        return metrics.Cursor(), _Stamps(-1, -1, -1)
    offset, checksum, *stamps = map(int, match.groups())
    return metrics.Cursor(offset, checksum), _Stamps(*stamps)


def _stamp(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _settings(run: Run, features: Json) -> Json:
    settings = {}
    with contextlib.suppress(InputError):  # a run that is still starting has none
        settings = flatten(run.config)
    for feature, found in features.items():
        settings[f"features.{feature}"] = "on" if found["on"] else f"off, because {found['why']}"
    return {safe(key): safe(json.dumps(value, ensure_ascii=False, default=str)) for key, value in settings.items()}


def _of_sets(line: Metrics) -> Metrics:
    """Return the evaluation sets' metrics. They get their own table: a breakdown has many, and few steps have any."""
    return {key: value for key, value in line.items() if key.startswith("eval/")}


def _without_sets(line: Metrics) -> Metrics:
    return {key: value for key, value in line.items() if not key.startswith("eval/")}


def _columns(lines: list[Metrics]) -> Json:
    """Return each metric's values, one a line. Only times are rounded: their last digits are noise."""
    columns: Json = {"step": []}
    for key in dict.fromkeys(key for line in lines for key in line):
        values = [_number(line.get(key)) for line in lines]
        if key.endswith("seconds") and "/" not in key:
            values = [float(f"{value:.6g}") if value else value for value in values]
        if any(value is not None for value in values):
            columns[safe(key)] = values
    return columns


def _number(value: object) -> float | None:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return int(value) if isinstance(value, int) else None


def _incident_files(run: Run) -> list[tuple[str, int, int]]:
    """Return what changes whenever an incident is recorded."""
    found = []
    for path in sorted(run.path.glob("incidents/*")):
        with contextlib.suppress(FileNotFoundError):  # a half-written file, since renamed
            stat = path.stat()
            found.append((path.name, stat.st_size, stat.st_mtime_ns))
    return found


def _incidents(run: Run) -> list[Json]:
    timeline = incidents.timeline(run.path)
    found = []
    for path in sorted(run.path.glob("incidents/*.md")):
        text = safe(path.read_text(encoding="utf-8", errors="replace"))
        file = incident_file.parse(path.stem, text)
        steps = timeline.get(path.stem, {})
        numbered = dict(enumerate(file.causes, 1))
        if not numbered:
            numbered[1] = Cause(summary="Its file has been edited.", action="", advice="", evidence={path.name: text})
        elif file.others > 0:
            summary = "Further causes, whose evidence was not kept. A reply that failed shows its own error."
            numbered[incidents.NOT_KEPT] = Cause(summary=summary, action="", advice="", evidence={}, count=file.others)
        causes = [_cause(number, cause, steps.get(number, [])) for number, cause in numbered.items()]
        found.append(
            {
                "kind": safe(path.stem),
                "count": file.count,
                "steps": sorted(set[int]().union(*steps.values())),
                "summary": causes[0]["summary"],
                "text": text,
                "causes": causes,
            }
        )
    return found


def _cause(number: int, cause: Cause, steps: list[int]) -> Json:
    return {
        "number": number,
        "count": cause.count,
        "steps": steps,
        "exception": cause.exception.rpartition(".")[2],  # as a failed completion names it
        "summary": cause.summary,
        "action": cause.action,
        "advice": cause.advice,
        "evidence": cause.evidence,
    }
