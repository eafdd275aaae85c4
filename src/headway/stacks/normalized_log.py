"""Log text made searchable however it was coloured, prefixed, quoted or wrapped.

A wrap may fall anywhere, even inside a word, so patterns are matched against the text with all white space removed.
"""

from __future__ import annotations

import bisect
import html
import itertools
import re
from collections.abc import Iterator

# Raw, spelt out, or with the escape lost.
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]|(?:\^\[|\\x1b|\\033)?\[\d{1,2}(?:;\d{1,3}){0,5}m|[\x00\ufeff\u200b]")
_TASK = re.compile(r"[ \t]*(\d{1,6}): ")  # srun --label
_PREFIX = re.compile(
    r"""\s*(?:
        \[(?:rank|default)(?P<rank>\d{1,6})\]:
      | \((?:[^()]{0,80}\ )?pid=(?P<pid>\d+)(?:,\ ip=[^()]{1,50})?\)
      | \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d[\d.,]*Z?\]?
      | >(?=\s|$) | [│┃]
    )""",
    re.X,
)
_LINK = re.compile(r"\[([^\[\]]{1,200})\]\(https?://[^()\s]{1,500}\)")


def pattern(text: str) -> re.Pattern[str]:
    """Compile a pattern that is written with its spaces, for reading."""
    return re.compile(text.replace(" ", ""))


class NormalizedLog:
    """The lines of one process, as far as prefixes tell them apart."""

    def __init__(self, process: str, rank: int | None) -> None:
        self.process, self.rank = process, rank
        self._lines: list[str] = []
        self._numbers: list[int] = []
        self._prefixed: list[bool] = []
        self._starts: list[int] = []
        self.text = ""

    @classmethod
    def split(cls, text: str, first_line: int = 1) -> Iterator[NormalizedLog]:
        """A line with no prefix may be the rest of the one before it, so it stays with that."""
        text = _LINK.sub(r"\1", _COLOUR.sub("", html.unescape(text) if ";" in text else text))
        lines = [
            (n, line) for n, whole in enumerate(text.split("\n"), first_line) for line in whole.split("\r") if line
        ]
        tasks = [_TASK.match(line) for _, line in lines]
        # The same few numbers on most lines are tasks. Ever new ones are line numbers, and a stray one is just text.
        labelled = 2 * sum(map(bool, tasks)) >= len(tasks)
        distinct = labelled and 2 * len({task[1] for task in tasks if task}) <= len(tasks)
        found: dict[str, NormalizedLog] = {}
        latest: dict[str, NormalizedLog] = {}  # by task
        for (number, line), label in zip(lines, tasks, strict=True):
            at, owner, rank = label.end() if label and labelled else 0, "", None
            task = f"task {label[1]}" if label and distinct else ""
            while prefix := _PREFIX.match(line, at):
                at, rank = prefix.end(), int(prefix["rank"]) if prefix["rank"] else rank
                owner = f"pid {prefix['pid']}" if prefix["pid"] else owner
            if (owner := owner if rank is None else f"rank {rank}") or task not in latest:
                latest[task] = found.get(owner or task) or found.setdefault(owner or task, cls(owner or task, rank))
            latest[task]._lines.append(line[at:].rstrip().removesuffix("│") if "│" in line else line[at:])
            latest[task]._numbers.append(number)
            latest[task]._prefixed.append(bool(owner or task))
        for passage in found.values():
            pieces = ["".join(line.split()) for line in passage._lines]
            passage.text, passage._starts = "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
            yield passage

    def line_number(self, at: int) -> int:
        return self._numbers[self._index(at)]

    def has_prefix(self, at: int) -> bool:
        return self._prefixed[self._index(at)]

    def line_around(self, at: int) -> tuple[int, int]:
        index = self._index(at)
        return self._starts[index], self._starts[index + 1]

    def quote(self, start: int, end: int) -> str:
        """Return a match with its spaces, and nothing around it, where a secret might be."""
        pieces = []
        for index in range(self._index(start), self._index(end - 1) + 1):
            skip, keep = max(0, start - self._starts[index]), end - max(start, self._starts[index])
            found = re.match(rf"(?:\s*+\S){{{skip}}}+((?:\s*+\S){{0,{keep}}}+\s?)", self._lines[index])
            pieces.append(found[1] if found else "")
        return " ".join("".join(pieces).split())

    def _index(self, at: int) -> int:
        return min(bisect.bisect_right(self._starts, at), len(self._lines)) - 1
