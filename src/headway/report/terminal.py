"""Read and write the standard streams from an event loop, without blocking it and without dropping any text."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import signal
from collections import deque
from typing import TextIO

from headway.errors import InputError, StoppedError
from headway.runtime.waiting import pause

_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 24  # bytes


class LineReader:
    """Reads a stream line by line. `ended` is set once every line has been returned."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._descriptor = _descriptor_of(stream)
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        self._buffer = b""
        self._exhausted = False
        self.is_terminal = self._descriptor is not None and os.isatty(self._descriptor)

    @property
    def ended(self) -> bool:
        return self._exhausted and not self._buffer

    async def next_line(self, seconds: float) -> str | None:
        """Return a line without its end, or None if none has come in this time. Raises InputError."""
        while b"\n" not in self._buffer and not self._exhausted:
            if not await _ready(self._descriptor, seconds, writing=False):
                return None
            data = self._read()
            self._exhausted = not data
            self._buffer += data
            if len(self._buffer) > _LONGEST_LINE:
                raise InputError("Standard input has a line of over 16 MB. Give text, with one message a line.")
        if self.ended:
            return None
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line.decode(self._encoding, "replace").removesuffix("\r")

    def _read(self) -> bytes:
        try:
            if self._descriptor is not None:
                return os.read(self._descriptor, _BLOCK)
            return self._stream.readline().encode(self._encoding) if self._stream else b""
        except OSError as error:
            raise InputError(f"Standard input cannot be read: {error.strerror or error}.") from None


class OrderedWriter:
    """Writes to several streams in one order. What a slow reader has not taken stays queued."""

    def __init__(self) -> None:
        self._queue = deque[tuple[TextIO, bytes]]()

    def add(self, stream: TextIO | None, text: str) -> None:
        if stream is not None:
            data = text.encode(stream.encoding or "utf-8", "backslashreplace")
            size = select.PIPE_BUF if _descriptor_of(stream) is not None else len(data) + 1  # what cannot block
            self._queue.extend((stream, data[start : start + size]) for start in range(0, len(data), size))

    async def drain(self, seconds: float) -> bool:
        """Write what is queued, and return False if a stream took nothing for this long. Raises HeadwayError."""
        while self._queue:
            stream, data = self._queue[0]
            descriptor = _descriptor_of(stream)
            if not await _ready(descriptor, seconds, writing=True):
                return False
            try:
                if descriptor is None:
                    stream.write(data.decode(stream.encoding or "utf-8"))
                    written = len(data)
                else:
                    written = os.write(descriptor, data)
            except BrokenPipeError:
                raise StoppedError("Stopped, since nothing reads the output any more.", signal.SIGPIPE) from None
            except OSError as error:
                raise InputError(f"The output cannot be written: {error.strerror}.") from None
            self._queue.popleft()
            if written < len(data):
                self._queue.appendleft((stream, data[written:]))
        return True


def _descriptor_of(stream: TextIO | None) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # it is kept in memory
        return stream.fileno() if stream else None
    return None


async def _ready(descriptor: int | None, seconds: float, *, writing: bool) -> bool:
    """Return whether the descriptor can be used without blocking, as soon as it can or after this time."""
    if descriptor is None:
        return True
    loop = asyncio.get_running_loop()
    watch, unwatch = (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
    ready: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not ready.done():
            ready.set_result(None)

    try:
        watch(descriptor, wake)
    except OSError:  # a file cannot be watched, and is always ready
        await pause(0)
        return True
    try:
        await pause(seconds, unless=ready)
    finally:
        unwatch(descriptor)
    return ready.done()
