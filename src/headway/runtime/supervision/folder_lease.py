"""The caller's hold on a run folder: take its lock, notice if it is moved, and leave a true status behind."""

from __future__ import annotations

import contextlib
import socket
from pathlib import Path

import psutil

from headway.errors import InputError
from headway.events import Outcome
from headway.runtime.process import output, tree
from headway.runtime.waiting import OverdueError, block
from headway.store import files, status
from headway.store.folder import RunFolder
from headway.store.lock import Lock

TAKEOVER_SECONDS = 10.0


class FolderLease:
    """Holds a run folder's lock for one command. Every method touches the disk, so call it through `offload`."""

    def __init__(self, folder: Path, mark: str) -> None:
        """Lock the folder, and end what a dead holder left running. Raises InputError."""
        self._folder = folder
        RunFolder(folder).claim()
        try:
            self.lock = Lock(folder)
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error.strerror}. Choose another `out`.") from None
        try:
            self._take()
            path = folder / "status.json"
            self._earlier_status = path.read_bytes() if path.is_file() else None
            with contextlib.suppress(OSError):  # a full disk is diagnosed at the first write that matters
                status.write(folder, "starting")
                self.lock.sign(mark)
                output.rotate(folder / "logs")
        except BaseException:
            self.lock.close()
            raise

    def displacement(self) -> str | None:
        """Return the message that ends the run, if its folder is no longer where it was. Raises OSError."""
        if not self.lock.displaced():
            return None
        if place := self.lock.folder_now():
            return f"{self._folder} was moved to {place} in mid-run. It is whole: resume with `--out {place}`."
        return (
            f"{self._folder} or its lock was deleted, or moved to another disk, in mid-run. "
            "If the folder still exists, resume with `out` naming it."
        )

    def sign_off(self, outcome: Outcome, *, trained: bool) -> None:
        """Write how the run ended. If no training was begun or refused, the status stays as it was."""
        folder = self.lock.folder_now() if self.lock.displaced() else self._folder
        if folder is None:
            return
        if trained:
            status.write(folder, status.state_for(outcome.exit_code), message=outcome.message)
        elif self._earlier_status is not None:
            files.replace_file(folder / "status.json", self._earlier_status, durable=False)
        elif not RunFolder(folder).discard_if_unused():
            status.write(folder, status.state_for(outcome.exit_code), message=outcome.message)

    def _take(self) -> None:
        lock = self.lock
        # A reader of the status holds the lock for an instant, and a dead holder's keeper for a moment.
        with contextlib.suppress(OverdueError):
            block(lock.try_take, what="the lock", whom="its holder", seconds=0.3)
        holder = lock.holder()
        same_host = holder.get("host") == socket.gethostname()
        if not lock.try_take() and (not same_host or _is_running(holder["pid"])):
            raise InputError(
                f"{self._folder} is in use by pid {holder.get('pid', 'unknown')} on {holder.get('host', 'this host')}. "
                "Stop that run, or choose another `out`."
            )
        if same_host and not _is_running(holder["pid"]):

            def take_over() -> bool:
                none_left = tree.kill(tree.family(holder["lineage"]))
                return none_left and lock.try_take()

            block(
                take_over,
                what="the lock",
                whom=f"what pid {holder['pid']} left running",
                seconds=TAKEOVER_SECONDS,
            )


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return tree.is_alive(psutil.Process(pid))
    return False
