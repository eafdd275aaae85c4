"""The Markdown file of one kind of incident: how it is written, and how it is read back."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from headway.events import Incident
from headway.store.causes import Cause
from headway.utils.text import fenced, printable, redact, shorten

_LONGEST_EVIDENCE = 20_000
_ACTION = "What was done"
_ADVICE = "What to try"
_SEEN = re.compile(r"^Seen (\d+) times?, last at (.*)\.$", re.M)
_CAUSE = re.compile(r"# Cause \d+ of \d+, seen (\d+) times?")
_OTHERS = "# Other causes"
_BLOCK = re.compile(r"^(?P<fence>`{3,})text\n(?P<verbatim>(?s:.*?))\n(?P=fence)$|^.+$", re.M)


@dataclass(slots=True, kw_only=True)
class IncidentFile:
    """The contents of one incident file: how often a kind of incident was seen, and its distinct causes."""

    kind: str
    count: int = 0
    last_seen: str = ""
    causes: list[Cause] = field(default_factory=list)

    @property
    def others(self) -> int:
        """The number of incidents whose causes there was no room to keep."""
        return self.count - sum(cause.count for cause in self.causes)


def cause_of(incident: Incident) -> Cause:
    """Return the incident as it is stored: without secrets or control characters, and of a bounded size."""
    evidence = {
        _one_line(heading): printable(shorten(redact(text.strip("\n")), _LONGEST_EVIDENCE))
        for heading, text in incident.evidence.items()
        if text.strip()
    }
    return Cause(
        summary=_one_line(incident.summary),
        action=_one_line(incident.action),
        advice=_one_line(incident.advice),
        evidence=evidence,
    )


def render(file: IncidentFile) -> str:
    """Return the Markdown text of an incident file."""
    parts = [f"# {_escape(_one_line(file.kind))}", f"Seen {_times(file.count)}, last at {file.last_seen}."]
    for number, cause in enumerate(file.causes, 1):
        if cause.count != file.count:
            parts.append(f"# Cause {number} of {len(file.causes)}, seen {_times(cause.count)}")
        parts += [_escape(cause.summary), f"## {_ACTION}", _escape(cause.action)]
        parts += [f"## {_ADVICE}", _escape(cause.advice)]
        for heading, text in cause.evidence.items():
            parts += [f"## {_escape(heading)}", fenced(text)]
    if file.others > 0:
        parts += [_OTHERS, f"Causes that there is no room to keep were seen {_times(file.others)}."]
    return "\n\n".join(parts) + "\n"


def parse(kind: str, text: str) -> IncidentFile:
    """Read what `render` wrote. A file without its count reads as empty."""
    seen = _SEEN.search(text)
    if not seen:
        return IncidentFile(kind=kind)
    causes: list[Cause] = []
    heading = ""
    for block in _BLOCK.finditer(text, seen.end()):
        if block[0] == _OTHERS:
            break
        numbered = _CAUSE.fullmatch(block[0])
        if numbered or not causes:
            count = int(numbered[1] if numbered else seen[1])  # a lone cause has no heading, and so no count of its own
            causes.append(Cause(summary="", action="", advice="", evidence={}, count=count))
            heading = ""
        if numbered:
            continue
        if block["fence"]:
            causes[-1].evidence[heading] = block["verbatim"]
        elif block[0].startswith("## "):
            heading = _unescape(block[0].removeprefix("## "))
        elif heading == _ACTION:
            causes[-1].action = _unescape(block[0])
        elif heading == _ADVICE:
            causes[-1].advice = _unescape(block[0])
        elif not heading:
            causes[-1].summary = _unescape(block[0])
    return IncidentFile(kind=kind, count=int(seen[1]), last_seen=seen[2], causes=causes)


def times_seen(text: str) -> int:
    """Return the count in an incident file's text, or 0 if it has none."""
    found = _SEEN.search(text)
    return int(found[1]) if found else 0


def _times(count: int) -> str:
    return "1 time" if count == 1 else f"{count} times"


def _one_line(text: str) -> str:
    return printable(" ".join(redact(text).split()))


def _escape(line: str) -> str:
    """Escape what would let quoted text become a tag, a link, an image, a heading or a block."""
    return re.sub(r"<(?=[A-Za-z/!?])|^(?:#|```)|(?<=\])\(", r"\\\g<0>", line)


def _unescape(line: str) -> str:
    return re.sub(r"\\(?=<[A-Za-z/!?])|^\\(?=#|```)|(?<=\])\\(?=\()", "", line)
