"""Feed a run from an iterator that lives in the caller."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from headway.config.streams import Stream, is_stream
from headway.data.stream_reader import StreamReader
from headway.data.stream_request import ReadHeldRows, ReadRows
from headway.runtime.supervision.caller import Answers
from headway.runtime.waiting import OverdueError, stand_by, wait
from headway.types import Failure


def kept_here(settings: dict[str, Any]) -> tuple[dict[str, Any], Answers]:
    """Return the settings as they can be sent to the controller, and what answers its requests for rows."""
    held: dict[str, _HeldStream] = {}

    def served(value: Any) -> Any:
        stream = Stream.of(value) if is_stream(value) else value
        if not isinstance(stream, Stream) or stream.key is None:
            return stream
        if stream.key not in held:
            held[stream.key] = _HeldStream(stream)
        return replace(stream, served=True)

    def with_data_served(table: Mapping[str, Any]) -> dict[str, Any]:
        changed = dict(table)
        if "data" in table:
            changed["data"] = served(table["data"])
        if isinstance(table.get("sets"), Mapping):
            changed["sets"] = {name: served(data) for name, data in table["sets"].items()}
        return changed

    async def answer(question: ReadHeldRows) -> bytes:
        return await held[question.key].fetch(question.request, question.seconds)

    settings = with_data_served(settings)
    evaluation = settings.get("eval")
    if isinstance(evaluation, BaseModel):
        evaluation = {name: getattr(evaluation, name) for name in evaluation.model_fields_set}
    if isinstance(evaluation, Mapping):
        settings["eval"] = with_data_served(evaluation)
    return settings, {ReadHeldRows: answer} if held else {}


class _HeldStream:
    """Reads a stream in a thread, and always the same one, since a database connection may be tied to its thread."""

    def __init__(self, stream: Stream) -> None:
        self._name = stream.name
        self._reader = StreamReader(stream.held)
        self._work: deque[Callable[[], None] | None] = deque()
        self._bell = -1  # a descriptor that wakes the thread
        self._thread: threading.Thread | None = None

    async def fetch(self, request: ReadRows, seconds: float) -> bytes:
        """Return a pickled Reading, or a pickled Failure with the thread's stack if the stream is overdue."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[bytes] = loop.create_future()
        reader = self._reader

        def deliver(pickled: bytes) -> None:
            if not answer.done():
                answer.set_result(pickled)

        def work() -> None:
            pickled = pickle.dumps(reader.read(request))
            with contextlib.suppress(RuntimeError):  # the run has ended
                loop.call_soon_threadsafe(deliver, pickled)

        thread = self._started()
        self._work.append(work)
        os.eventfd_write(self._bell, 1)
        try:
            return await wait(answer, what="its next rows", whom=self._name, seconds=seconds)
        except OverdueError:
            frame = sys._current_frames().get(thread.ident or 0)
            stack = "".join(traceback.format_stack(frame)) if frame else ""
            return pickle.dumps(
                Failure(kind="overdue", what=f"did not finish in {seconds:.1f} s", evidence={"Stack": stack})
            )

    def _started(self) -> threading.Thread:
        if self._thread is None:
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._thread = threading.Thread(target=_serve, args=[self._work, self._bell], name=self._name, daemon=True)
            self._thread.start()
            weakref.finalize(self, self._work.append, None)
        return self._thread


def _serve(work: deque[Callable[[], None] | None], bell: int) -> None:
    """Do each piece of work, until one is None."""

    def asked() -> bool:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(bell)
        return bool(work)

    while True:
        stand_by(asked, readable=[bell])
        piece = work.popleft()
        if piece is None:
            os.close(bell)
            return
        piece()
