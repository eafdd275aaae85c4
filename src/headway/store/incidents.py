"""incidents/: a Markdown file for each kind of fault, with the evidence of each cause, and a timeline of them all."""

from __future__ import annotations

import contextlib
import json
import re
import threading
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from headway.events import Incident
from headway.store import files, incident_file, incident_inputs, metrics
from headway.store.causes import Cause
from headway.store.incident_file import times_seen as times_seen
from headway.store.incident_inputs import RewardIncident
from headway.utils.text import safe

NOT_KEPT = 0  # the number, in the timeline, of a cause that its file had no room for
_MOST_CAUSES = 20  # of one kind
_MOST_ALIKE = 5  # with one type of exception, or with none, so that one type cannot crowd out another
_REPEATS = "The next times"  # the heading over the summaries of repeats
_MOST_REPEATS = 5
_REPLAY = "To debug it"
_TIMELINE = "timeline.jsonl"
_LONG_TIMELINE = 16 << 20  # past this size, a cause gets one entry a step
_TAIL = 1 << 14

# Episodes fail side by side, and each is recorded by a thread of its own, under that thread's deadline.
_recording = threading.Lock()


def path_of(run: Path, kind: str) -> Path:
    """Return the Markdown file for a kind of incident."""
    slug = re.sub(r"[^\w-]+", "-", kind, flags=re.ASCII)[:120]
    return run / "incidents" / f"{slug}.md"


def record(run: Path, incident: Incident) -> int:
    """Write or count the incident, and return how often its kind has now been seen."""
    path = path_of(run, incident.kind)
    moment = datetime.now().astimezone()
    step = metrics.last_step(run) + 1 if incident.step is None else incident.step
    path.parent.mkdir(exist_ok=True)
    with _recording:
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        file = incident_file.parse(incident.kind, text)
        number = _count(file.causes, incident_file.cause_of(incident))
        if number != NOT_KEPT:
            _add_replay(run, incident, f"{path.stem}-{number}", file.causes[number - 1])
        file.count += 1
        file.last_seen = f"{moment:%Y-%m-%d %H:%M:%S %z}"
        files.replace_file(path, incident_file.render(file).encode(), durable=False)
        _add_to_timeline(path.with_name(_TIMELINE), {"kind": path.stem, "cause": number, "step": step}, moment)
    return file.count


def timeline(run: Path) -> dict[str, dict[int, list[int]]]:
    """Return the steps at which incidents happened, by kind and then by the number of their cause."""
    path = run / "incidents" / _TIMELINE
    steps = defaultdict[str, defaultdict[int, set[int]]](lambda: defaultdict(set))
    lines = path.read_bytes().splitlines() if path.is_file() else []
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a half-written line
            entry = json.loads(line)
            step = int(entry["step"])
            steps[entry["kind"]][entry.get("cause", 1)].add(step)
    return {kind: {cause: sorted(found) for cause, found in causes.items()} for kind, causes in steps.items()}


def _count(causes: list[Cause], new: Cause) -> int:
    """Count the new incident under its cause, adding that if there is room. Return the cause's number, from 1."""
    signature = new.signature
    for number, cause in enumerate(causes, 1):
        if cause.signature == signature:
            cause.count += 1
            _note_repeat(cause, new.summary)
            return number
    alike = sum(cause.exception == new.exception for cause in causes)
    if len(causes) >= _MOST_CAUSES or alike >= _MOST_ALIKE:
        return NOT_KEPT
    new.count = 1
    causes.append(new)
    return len(causes)


def _add_replay(run: Path, incident: Incident, name: str, cause: Cause) -> None:
    """Keep the input of a reward's failed call, and say how to replay it, unless its cause has one already."""
    if isinstance(incident, RewardIncident) and incident.call and _REPLAY not in cause.evidence:
        cause.evidence[_REPLAY] = safe(incident_inputs.keep(run, name, incident.call))


def _note_repeat(cause: Cause, summary: str) -> None:
    """Keep the summaries of the first few repeats, which name other rows and values."""
    repeats = cause.evidence.get(_REPEATS, "").splitlines()
    if len(repeats) < _MOST_REPEATS and summary not in (cause.summary, *repeats):
        cause.evidence[_REPEATS] = "\n".join([*repeats, summary])


def _add_to_timeline(path: Path, entry: dict[str, object], moment: datetime) -> None:
    with path.open("a+b") as file:
        size = file.tell()
        file.seek(max(0, size - _TAIL))
        tail = file.read()
        line_up_to_time = json.dumps(entry).encode().removesuffix(b"}") + b","
        if size >= _LONG_TIMELINE and line_up_to_time in tail:
            return
        if tail and not tail.endswith(b"\n"):  # a kill tore the last entry
            file.write(b"\n")
        file.write(json.dumps(entry | {"time": moment.isoformat(timespec="seconds")}).encode() + b"\n")
