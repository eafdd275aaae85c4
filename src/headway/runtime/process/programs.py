"""Run an outside program under a deadline."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence
from subprocess import PIPE, STDOUT

from headway.runtime.waiting import wait


async def run(command: Sequence[str], *, what: str, seconds: float, stdin: bytes = b"") -> tuple[int | None, str]:
    """Return the program's exit code and output. Raises OSError if it cannot start, or OverdueError."""
    starting = asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, start_new_session=True)
    process = await wait(starting, what=what, whom=command[0], seconds=seconds)
    try:
        output, _ = await wait(process.communicate(stdin), what=what, whom=command[0], seconds=seconds)
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output.decode(errors="replace")
