"""incidents/: a Markdown file for each kind of fault. A repeat raises the count and nothing else."""

from __future__ import annotations

import re
from datetime import datetime
from pathlib import Path

from headway.core.events import Incident
from headway.core.text import fenced, printable, redact, shorten
from headway.store import files

_SEEN = re.compile(r"^Seen (\d+) times?, last at .*$", re.M)
_LONGEST_EVIDENCE = 20_000


def path_of(run: Path, kind: str) -> Path:
    slug = re.sub(r"[^\w-]+", "-", kind, flags=re.ASCII)[:120]
    return run / "incidents" / f"{slug}.md"


def record(run: Path, incident: Incident) -> int:
    """Write or count the incident, and return how often its kind has now been seen."""
    path = path_of(run, incident.kind)
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if not _SEEN.search(text):
        text = render(incident)
    count = times_seen(text) + 1
    seen = f"Seen {count} time{'s' * (count > 1)}, last at {datetime.now().astimezone():%Y-%m-%d %H:%M:%S %z}."
    files.replace_file(path, _SEEN.sub(seen, text, count=1).encode(), durable=False)
    return count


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
