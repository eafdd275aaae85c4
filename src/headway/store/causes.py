"""Tell whether two incidents of one kind have the same cause, so that each cause keeps its own evidence."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass

_TRACEBACK = "Traceback (most recent call last):"
_FRAME = re.compile(r'^[ |]*File "(?P<file>.+)", line (?P<line>\d+),? in (?P<function>.+)$', re.M)
_PY_SPY_FRAME = re.compile(r"^ +(?P<function>\S+) \((?P<file>.+):(?P<line>\d+)\)$", re.M)
_EXCEPTION = re.compile(r"^(?:  \| )?([^\W\d][\w.<>]*)(?::|$)", re.M)
_LIBRARY = re.compile(r"[/\\](?:site-packages|dist-packages|python3\.\d+)[/\\]|^<frozen ")
_VALUE = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\[[^\]]*\]|\{[^}]*\}|[-+]?(?<!\w)\d[\w.]*""")


@dataclass(slots=True, kw_only=True)
class Cause:
    """One cause of a kind of incident: the stored text of the first incident that had it, and how many have had it."""

    summary: str
    action: str
    advice: str
    evidence: dict[str, str]
    count: int = 0

    @property
    def exception(self) -> str:
        """The type of the exception that was raised, or "" if the evidence has no traceback."""
        traceback = self._traceback
        frames = list(_FRAME.finditer(traceback))
        if not frames:
            return ""
        found = _EXCEPTION.search(traceback, frames[-1].end())
        return found[1] if found else ""

    @property
    def signature(self) -> Hashable:
        """A key that is equal for incidents with the same cause.

        An exception is identified by its type and the lines that raised it, since its message may quote any value.
        Anything else is identified by its summary with the values blanked out, and by the functions on its stack.
        Line numbers are left out there, because a busy loop is caught at a different line each time.
        """
        if exception := self.exception:
            return exception, frozenset(frame.group("file", "line") for frame in _own_frames(self._traceback))
        functions = frozenset(frame.group("file", "function") for frame in _own_frames(self.evidence.get("Stack", "")))
        return without_values(self.summary), functions

    @property
    def _traceback(self) -> str:
        """The last traceback: in the stack if a function raised, or in the output if a process died of it."""
        for heading in ("Stack", "Last output"):
            _, found, traceback = self.evidence.get(heading, "").rpartition(_TRACEBACK)
            if found:
                return traceback
            if self.evidence.get(heading):
                break
        return ""


def without_values(message: str) -> str:
    """Blank out the numbers, quotations and containers in a message."""
    return _VALUE.sub("_", message)


def _own_frames(stack: str) -> list[re.Match[str]]:
    """Return the frames outside installed libraries, if there are any. One call can fail at many places in those."""
    frames = [*_FRAME.finditer(stack), *_PY_SPY_FRAME.finditer(stack)]
    return [frame for frame in frames if not _LIBRARY.search(frame["file"])] or frames
