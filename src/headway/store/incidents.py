"""incidents/: a Markdown file for each kind of fault. A repeat raises its count, and adds to the timeline."""

from __future__ import annotations

import contextlib
import json
import re
from datetime import datetime
from pathlib import Path

from headway.core.events import Incident
from headway.core.text import fenced, printable, redact, shorten
from headway.store import files, metrics

_SEEN = re.compile(r"^Seen (\d+) times?, last at .*$", re.M)
_LONGEST_EVIDENCE = 20_000
_TIMELINE, _LARGEST_TIMELINE = "timeline.jsonl", 16 << 20


def path_of(run: Path, kind: str) -> Path:
    slug = re.sub(r"[^\w-]+", "-", kind, flags=re.ASCII)[:120]
    return run / "incidents" / f"{slug}.md"


def record(run: Path, incident: Incident) -> int:
    """Write or count the incident, and return how often its kind has now been seen."""
    path = path_of(run, incident.kind)
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if not _SEEN.search(text):
        text = render(incident)
    count, moment = times_seen(text) + 1, datetime.now().astimezone()
    seen = f"Seen {count} time{'s' * (count > 1)}, last at {moment:%Y-%m-%d %H:%M:%S %z}."
    files.replace_file(path, _SEEN.sub(seen, text, count=1).encode(), durable=False)
    entry = {"kind": path.stem, "step": metrics.last_step(run) + 1, "time": moment.isoformat(timespec="seconds")}
    with path.with_name(_TIMELINE).open("ab") as file:
        if file.tell() < _LARGEST_TIMELINE:
            file.write(json.dumps(entry).encode() + b"\n")
    return count


def timeline(run: Path) -> dict[str, list[int]]:
    """Return the steps during which each kind of incident happened."""
    path, steps = run / "incidents" / _TIMELINE, dict[str, set[int]]()
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # torn
            entry = json.loads(line)
            steps.setdefault(entry["kind"], set()).add(int(entry["step"]))
    return {kind: sorted(found) for kind, found in steps.items()}


def times_seen(text: str) -> int:
    found = _SEEN.search(text)
    return int(found[1]) if found else 0


def render(incident: Incident) -> str:
    parts = [
        f"# {_prose(incident.kind)}",
        "Seen 0 times, last at no time.",
        _prose(incident.summary),
        f"## What was done\n\n{_prose(incident.action)}",
        f"## What to try\n\n{_prose(incident.advice)}",
        *(f"## {heading}\n\n{_verbatim(text)}" for heading, text in incident.evidence.items() if text.strip()),
    ]
    return "\n\n".join(parts) + "\n"


def _prose(text: str) -> str:
    """Escape what would let quoted text become a tag, a link or an image."""
    return re.sub(r"<(?=[A-Za-z/!?])|(?<=\])\(", r"\\\g<0>", printable(redact(" ".join(text.split()))))


def _verbatim(text: str) -> str:
    return fenced(printable(shorten(redact(text.strip("\n")), _LONGEST_EVIDENCE)))
