"""A finding as text, JSON or Markdown. All hide secrets; Markdown, being for strangers, also hides who and where."""

from __future__ import annotations

import json
import re
import socket
from collections import defaultdict
from dataclasses import asdict

from headway.doctor.case import Case, Finding, Process
from headway.utils.text import fenced, printable, scrub

_FRAMES, _GROUPS = 8, 8
_PERSONAL = [
    (re.compile(r"(?<![\w.])(/(?:home|Users|data|scratch|mnt)/[^/\s]+|/root)(?=/)"), "~"),
    (re.compile(r"\b(?!127\.)\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[\da-f]{0,4}:){4,7}[\da-f]{1,4}\b"), "[address]"),
    (re.compile(r"(?<=://)(?!localhost|127\.|\[address)[^/\s:]+|(?<=Connect to )(?!\[address)[\w.-]+"), "[host]"),
]


def as_json(finding: Finding) -> str:
    fields = {name: _shown(x) if isinstance(x, str) else list(map(_shown, x)) for name, x in asdict(finding).items()}
    return json.dumps(fields, indent=1)


def as_text(finding: Finding, case: Case) -> str:
    sections = {
        "Suspects": finding.suspects[:16],
        "Evidence": finding.evidence,
        "Stacks (equal ones folded, the odd ones first, idle threads hidden)": _stacks(case),
        "Processes": [_facts(process) for process in case.processes[:32] if process.state],
        "What to do": finding.advice,
    }
    parts = [f"{finding.verdict} ({finding.confidence} confidence)\n{finding.summary}"]
    parts += ["\n  ".join([f"{heading}:", *lines]) for heading, lines in sections.items() if lines]
    return _shown("\n\n".join(parts))


def as_markdown(finding: Finding, case: Case) -> str:
    text = as_text(finding, case)
    for expression, stand_in in _PERSONAL:
        text = expression.sub(stand_in, text)
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "[host]", text)
    return f"### headway doctor: {finding.verdict}\n\n{fenced(text)}"


def _stacks(case: Case) -> list[str]:
    groups = defaultdict[tuple[str, ...], list[Process]](list)
    for process in case.processes:
        if process.reading:
            groups[tuple(map(str, process.reading.thread.frames))].append(process)
    lines = []
    for frames, members in sorted(groups.items(), key=lambda group: len(group[1]))[:_GROUPS]:
        first, more = members[0], f" and {len(members) - 4} more" if len(members) > 4 else ""
        assert first.reading
        hidden = f"; {len(first.threads) - 1} other threads" if len(first.threads) > 1 else ""
        lines.append(
            f"{', '.join(p.name for p in members[:4])}{more}, thread {first.reading.thread.name or 'unnamed'}{hidden}"
        )
        telling = [
            frame
            for frame in frames
            if not re.match(r"_?(wrapped_)?call_impl|_?_?(call_*|wrapper|decorate_context) ", frame)
        ]
        lines += [f"    {frame}" for frame in telling[:_FRAMES]] + [f"    … {len(frames)} frames in all"] * (
            len(telling) > _FRAMES
        )
    return lines


def _facts(process: Process) -> str:
    links = [f"connected to {', '.join(list(dict.fromkeys(process.connections))[:6])}"] if process.connections else []
    return f"{process.name}: {'; '.join([process.state, f'{process.cpu:.1f} cores', *process.facts, *links])}"


def _shown(text: str) -> str:
    return printable(scrub(text))
