"""One run at a time in a folder, by a lock that dies with its holders."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from headway.store.files import read_json

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # Lustre and NFS, on some clusters
_STALE_SECONDS = 120.0  # a live run rewrites its status twice a second, and clocks differ between machines
_SIGNATURE_BYTES = 400


class Lock:
    """The lock on a run folder, held through an open file.

    The calling process passes that file on to the keeper, so the lock is free only once the keeper has cleaned up.
    On a file system without `flock` it is not `enforced`: it then counts as held while the process that signed it
    is seen to be alive.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "lock"
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)
        self.enforced = True
        self._lineage: str | None = None  # what we signed with

    def try_take(self) -> bool:
        """Take the lock if it is free, without waiting, and return whether it is now ours."""
        taken = _try_flock(self.descriptor, fcntl.LOCK_EX)
        self.enforced = taken is not None
        if taken is None:
            return not _signer_lives(self.path.parent)
        return taken

    def holder(self) -> dict[str, Any]:
        """Return the pid, host and lineage of the last process to sign the lock."""
        return read_json(self.path) or {}

    def sign(self, lineage: str) -> None:
        """Write this process's pid, host and start time, and the run's lineage, into the lock file."""
        started = psutil.Process().create_time()
        signature = {"pid": os.getpid(), "host": socket.gethostname(), "lineage": lineage, "started": started}
        os.pwrite(self.descriptor, json.dumps(signature).ljust(_SIGNATURE_BYTES).encode(), 0)
        self._lineage = lineage

    def displaced(self) -> bool:
        """Return whether the folder's lock is no longer the one that we signed. Raises OSError."""
        try:
            return self._lineage is not None and self._lineage.encode() not in self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return True

    def folder_now(self) -> Path | None:
        """Return where the locked folder is now, or None if it has been deleted or moved to another disk."""
        with contextlib.suppress(OSError):
            path = Path(os.readlink(f"/proc/self/fd/{self.descriptor}"))
            return path.parent if path.name == "lock" else None
        return None

    def close(self) -> None:
        if self._lineage and not self.enforced:  # a script may live on after its run
            with contextlib.suppress(OSError):
                os.ftruncate(self.descriptor, 0)
        os.close(self.descriptor)


def is_held(folder: Path) -> bool:
    """Return whether a live run holds the folder's lock."""
    try:
        with (folder / "lock").open("rb") as file:
            taken = _try_flock(file.fileno(), fcntl.LOCK_SH)
        return _signer_lives(folder) if taken is None else not taken
    except OSError:
        return False


def is_suspended(folder: Path) -> bool:
    """Return whether the lock's signer is on this machine and stopped, as by Ctrl-Z."""
    with contextlib.suppress(psutil.Error):
        signer = _signer(read_json(folder / "lock") or {})
        return signer is not None and signer.status() == psutil.STATUS_STOPPED
    return False


def _try_flock(descriptor: int, kind: int) -> bool | None:
    """Return whether the lock was taken, or None if this file system has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return True


def _signer_lives(folder: Path) -> bool:
    """Return whether the signer is alive. One on another machine is judged by the age of status.json."""
    signature = read_json(folder / "lock") or {}
    with contextlib.suppress(psutil.Error, FileNotFoundError):
        if signature.get("host") not in (None, socket.gethostname()):
            return time.time() - (folder / "status.json").stat().st_mtime < _STALE_SECONDS
        signer = _signer(signature)
        return signer is not None and signer.status() != psutil.STATUS_ZOMBIE
    return False


def _signer(signature: dict[str, Any]) -> psutil.Process | None:
    """Return the signer if it is on this machine, and not a later process with its pid. Raises psutil.Error."""
    if signature.get("host") != socket.gethostname():
        return None
    process = psutil.Process(signature["pid"])
    return process if abs(process.create_time() - signature.get("started", 0)) < 2 else None
