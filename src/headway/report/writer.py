"""A stream that never blocks or fails, whatever has become of the terminal."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
from collections import deque
from typing import TextIO

from headway.runtime.waiting import OverdueError, block, now

_BACKLOG = 10_000  # writes; older ones are dropped
_FINISH_SECONDS = 1.0


class NonBlockingWriter(io.TextIOBase):
    """Queues text for a background thread to write. If the stream is stuck, the oldest writes are dropped."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._pending = deque[str](maxlen=_BACKLOG)
        self._descriptor: int | None = None
        self._written_at = now()
        self._writing = False
        self._guard = threading.Lock()
        if stream is not None and any(stream is own for own in (sys.__stdout__, sys.__stderr__)):
            # Bypass Python's buffer: a thread stuck while holding its lock would abort the interpreter's exit.
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
                self._descriptor = stream.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    @property
    def busy(self) -> bool:
        """Whether earlier text is still being written."""
        return self._writing

    def isatty(self) -> bool:
        return self._descriptor is not None and os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        with self._guard:
            self._pending.append(text)
            if not self._writing:
                self._writing = True
                threading.Thread(target=self._drain, name="headway output", daemon=True).start()
        return len(text)

    def finish(self) -> None:
        """Wait for the queued text to be written, but give up quietly if the stream stops taking it."""
        with contextlib.suppress(OverdueError):
            block(
                lambda: not self._writing,
                what="room",
                whom="whoever reads our output",
                seconds=_FINISH_SECONDS,
                moved=lambda: self._written_at,
            )

    def _drain(self) -> None:
        while True:
            with self._guard:
                if not self._pending:
                    self._writing = False
                    return
                text = self._pending.popleft()
            with contextlib.suppress(OSError, ValueError):
                self._emit(text)
            self._written_at = now()

    def _emit(self, text: str) -> None:
        if self._descriptor is not None:
            data = text.encode(self.encoding, "backslashreplace")
            while data:
                written = os.write(self._descriptor, data)
                data = data[written:]
        elif self._stream is not None:
            self._stream.write(text)
            self._stream.flush()
