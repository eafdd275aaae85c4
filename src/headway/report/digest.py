"""What the report page shows of a run as a whole, as plain JSON, and what of that a live page does not have yet."""

from __future__ import annotations

import contextlib
import json
import math
import operator
import re
import zlib
from collections.abc import Sequence
from typing import Any

from headway.config.settings import flatten
from headway.errors import InputError
from headway.events import Metrics
from headway.store import incident_file, incidents, metrics
from headway.store.causes import Cause
from headway.store.journal import Journal
from headway.store.run import Run
from headway.utils.text import safe

Json = dict[str, Any]

_SEEN = re.compile(r"(\d{1,15})" + r"-(\d{1,10})" * 4)


def names(runs: Sequence[Run]) -> list[str]:
    """Return the shortest endings of the runs' paths that tell them apart."""
    for depth in range(1, max(len(run.path.parts) for run in runs) + 1):
        found = ["/".join(run.path.parts[-depth:]) for run in runs]
        if len(set(found)) == len(found):
            break
    return [safe(name) for name in found]


def overview(run: Run, name: str, seen: str = "") -> Json:
    """Return the run's state, metrics, settings, incidents and kept steps.

    `seen` is the value of that name in an earlier overview. What has not changed since is then left out, and unless
    "from_start" is true the metrics continue the earlier ones. So a poll costs what is new, however long the run.
    """
    marks = _SEEN.fullmatch(seen)
    offset, checksum, *stamps_seen = map(int, marks.groups()) if marks else (0, 0, -1, -1, -1)
    status, journal = run.status(), Journal(run.path)
    update = metrics.follow(run.path, metrics.Cursor(offset, checksum))
    settings = _settings(run, status["features"])
    kept = {"train": journal.steps(), "eval": journal.steps(held_out=True)}
    stamps = [_stamp(settings), _stamp(kept), _stamp(_incident_files(run))]
    doing = next((p["doing"] for p in status["processes"] if p["role"] == "controller"), "")
    found = {
        "name": name,
        **{key: status[key] for key in ("state", "step", "steps")},
        "message": safe(status["message"] or doing),
        "metrics": _columns(update.lines),
        "from_start": update.from_start,
        "seen": "-".join(map(str, (*update.cursor, *stamps))),
    }
    settings_changed, kept_changed, incidents_changed = map(operator.ne, stamps, stamps_seen)
    if settings_changed:
        found["settings"] = settings
    if kept_changed:
        found["kept"] = kept
    if incidents_changed:
        found["incidents"] = _incidents(run)
    return found


def _stamp(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _settings(run: Run, features: Json) -> Json:
    settings = {}
    with contextlib.suppress(InputError):  # a run that is still starting has none
        settings = flatten(run.config)
    for feature, found in features.items():
        settings[f"features.{feature}"] = "on" if found["on"] else f"off, because {found['why']}"
    return {safe(key): safe(json.dumps(value, ensure_ascii=False, default=str)) for key, value in settings.items()}


def _columns(lines: list[Metrics]) -> Json:
    """Return each metric's values, one a line. Only times are rounded: their last digits are noise."""
    columns: Json = {"step": []}
    for key in dict.fromkeys(key for line in lines for key in line):
        values = [_number(line.get(key)) for line in lines]
        if key.endswith("seconds") and "/" not in key:
            values = [value and float(f"{value:.6g}") for value in values]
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
    timeline, found = incidents.timeline(run.path), []
    for path in sorted(run.path.glob("incidents/*.md")):
        text = safe(path.read_text(encoding="utf-8", errors="replace"))
        file, steps = incident_file.parse(path.stem, text), timeline.get(path.stem, {})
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
        "exception": cause.exception.rpartition(".")[2],  # as a failed reply names it
        "summary": cause.summary,
        "action": cause.action,
        "advice": cause.advice,
        "evidence": cause.evidence,
    }
