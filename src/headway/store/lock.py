"""One run at a time in a folder, by a lock that dies with its holders."""

from __future__ import annotations

import fcntl
import json
import os
import socket
from pathlib import Path
from typing import Any

from headway.store.files import read_json


class Lock:
    """Held through an open file. The caller passes it on, so it is free only once the keeper has cleaned up."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "lock"
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)

    def try_take(self) -> bool:
        return _try(self.descriptor, fcntl.LOCK_EX)

    def holder(self) -> dict[str, Any]:
        """Return the pid, host and lineage of the last process to sign the lock."""
        return read_json(self.path) or {}

    def sign(self, lineage: str) -> None:
        text = json.dumps({"pid": os.getpid(), "host": socket.gethostname(), "lineage": lineage})
        os.pwrite(self.descriptor, text.ljust(400).encode(), 0)

    def close(self) -> None:
        os.close(self.descriptor)


def is_held(folder: Path) -> bool:
    try:
        with (folder / "lock").open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
