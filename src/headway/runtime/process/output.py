"""What a child prints: always read, so that it never blocks, and kept only up to a limit."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from headway.utils.text import printable, scrub

TAIL_BYTES = 16 << 10
LOG_BYTES = 4 << 20


class Output:
    """Reads a child's stdout and stderr from a pipe. It keeps their end in memory, and appends them to a log."""

    def __init__(self, log: Path | None, before_logging: Callable[[], None] = lambda: None) -> None:
        self._before_logging = before_logging
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._log = log
        self._tail = b""
        self._unlogged = b""  # a last line that has not ended yet
        self.total = 0  # bytes read so far
        asyncio.get_running_loop().add_reader(self._reader, self._read)

    def tail(self, since: int = 0) -> str:
        """Return the end of what was printed after `total` was `since`."""
        for _ in range(4):
            self._read()
        count = min(len(self._tail), self.total - since)
        text = self._tail[len(self._tail) - count :].decode(errors="replace")
        cut_short = self.total - since > count  # the cut may have split a secret, which redaction would then miss
        return text.partition("\n")[2] if cut_short else text

    def close(self) -> None:
        self.tail()
        self._append(self._unlogged)
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)
        self._reader = -1

    def _read(self) -> None:
        try:
            data = os.read(self._reader, 1 << 16)
        except OSError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(self._reader)
        self._before_logging()
        self.total += len(data)
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        pending = (self._unlogged + data).replace(b"\r", b"\n")
        lines, newline, unfinished = pending.rpartition(b"\n")
        self._unlogged = unfinished[:TAIL_BYTES]
        self._append(lines + newline)

    def _append(self, data: bytes) -> None:
        if self._log is None or not data:
            return
        with contextlib.suppress(OSError):
            self._log.parent.mkdir(exist_ok=True)
            descriptor = os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o644)
            with open(descriptor, "ab") as file:
                room = LOG_BYTES - file.tell()
                if room > 0:
                    text = printable(scrub(data.decode(errors="replace"))).encode()
                    file.write(text if len(text) < room else text[:room] + b"\n[This log is full.]\n")
                else:
                    self._log = None


def rotate(folder: Path) -> None:
    """Make room in the logs that an earlier start filled."""
    for log in folder.glob("*.log"):
        if log.stat().st_size > LOG_BYTES / 2:
            log.replace(log.with_suffix(".log.old"))
