"""Whether a command's output shows progress. Health checks, monitors and retries go on in a dead job."""

from __future__ import annotations

import re

_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_COUNTER = re.compile(
    r"(?<![\d/])\d+(?= ?/ ?\d+(?![\d/]))|(?:step|epoch|iter\w*|batch|loss|reward|episode)s?\W{0,4}\d[\d.]*|\d+%\|", re.I
)
_TREADING_WATER = re.compile(r"retry|attempt|waiting|keep generating", re.I)
_REMEMBERED, _LONGEST = 10_000, 2000


class Novelty:
    """A line is new if its words are, or a counter in it is. With a pattern, only a new match of that counts."""

    def __init__(self, pattern: re.Pattern[str] | None) -> None:
        self._pattern, self._seen, self._unfinished = pattern, dict[int, None](), b""

    def hear(self, data: bytes) -> bool:
        *lines, self._unfinished = re.split(rb"[\r\n]", self._unfinished + data)
        self._unfinished = self._unfinished[-_LONGEST:]
        # A progress bar ends no line, so what there is of the last one counts too.
        texts = (_COLOUR.sub(b"", line[:_LONGEST]).decode(errors="replace") for line in (*lines, self._unfinished))
        new = {key: None for text in texts if (key := self._key(text)) is not None and key not in self._seen}
        self._seen |= new
        while len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        return bool(new)

    def _key(self, text: str) -> int | None:
        if self._pattern:
            return hash(found[0]) if (found := self._pattern.search(text)) else None
        words = tuple(word for word in re.findall(r"\w+", text) if word.isalpha())
        counters = () if _TREADING_WATER.search(text) else tuple(_COUNTER.findall(text))
        return hash((words, counters)) if words or counters else None
