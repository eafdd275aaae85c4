"""`--verbose`: show the controller's debug log, which has its decisions and every wait that it makes."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from headway.runtime.reporter import Reporter


class _DisplayHandler(logging.Handler):
    """Sends each record up to the display, which hides secrets and never blocks."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        clock = time.strftime("%H:%M:%S", time.localtime(record.created))
        line = f"debug {clock}.{int(record.msecs):03} {record.name.removeprefix('headway.')}: {record.getMessage()}"
        self._loop.call_soon_threadsafe(self._reporter.notice, line)


@contextlib.contextmanager
def shown(reporter: Reporter) -> Iterator[None]:
    """Show every record of the `headway` loggers meanwhile."""
    logger = logging.getLogger("headway")
    handler, level = _DisplayHandler(reporter), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
