"""Whether a command's output shows progress. Health checks, monitors and retries go on in a dead job."""

from __future__ import annotations

import re

_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_COUNTER = re.compile(
    r"(?<![\d/])\d+(?= ?/ ?\d+(?![\d/]))|(?:step|epoch|iter\w*|batch|loss|reward|episode)s?\W{0,4}\d[\d.]*|\d+%\|", re.I
)
_RETRYING = re.compile(r"retry|attempt|waiting|keep generating", re.I)  # its counters are no progress
_REMEMBERED = 10_000  # lines
_LONGEST = 2000  # bytes of a line that are looked at


class Novelty:
    """Tells new output from output that only repeats.

    A line is new if its words are, or a counter in it is. With a pattern, only a new match of that counts.
    """

    def __init__(self, pattern: re.Pattern[str] | None) -> None:
        self._pattern = pattern
        self._seen: dict[int, None] = {}  # an ordered set, oldest first
        self._unfinished = b""

    def hear(self, data: bytes) -> bool:
        """Take the next piece of output, and return whether any of it is new."""
        *lines, unfinished = re.split(rb"[\r\n]", self._unfinished + data)
        self._unfinished = unfinished[-_LONGEST:]
        any_new = False
        for line in (*lines, self._unfinished):  # a progress bar ends no line, so the unfinished one counts too
            text = _COLOUR.sub(b"", line[:_LONGEST]).decode(errors="replace")
            key = self._key(text)
            if key is not None and key not in self._seen:
                self._seen[key] = None
                any_new = True
        while len(self._seen) > _REMEMBERED:
            oldest = next(iter(self._seen))
            del self._seen[oldest]
        return any_new

    def _key(self, text: str) -> int | None:
        """Return a hash of what counts in the line, or None if nothing does."""
        if self._pattern:
            match = self._pattern.search(text)
            return hash(match[0]) if match else None
        words = tuple(word for word in re.findall(r"\w+", text) if word.isalpha())
        counters = () if _RETRYING.search(text) else tuple(_COUNTER.findall(text))
        return hash((words, counters)) if words or counters else None
