"""The top of the tree, inside the user's own process: holds the lock, forwards signals, watches the keeper."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from types import FrameType

import psutil

from headway.core.errors import HeadwayError, InputError
from headway.core.events import Job, Outcome
from headway.runtime import boot, keeper, output, tree, waiting
from headway.runtime.supervised import Launch
from headway.runtime.supervisor import Supervisor
from headway.runtime.waiting import OverdueError, block, now, offload
from headway.store import files, status
from headway.store.folder import RunFolder
from headway.store.lock import Lock

_TAKEOVER_SECONDS = 10.0


class Caller:
    """Supervises from a thread with its own event loop, since a notebook's main thread already runs one."""

    def __init__(self, job: Job, relay: Callable[[object], None], at_end: Callable[[Outcome], Awaitable[None]]) -> None:
        self._job, self._relay, self._at_end = job, relay, at_end
        self._mark = tree.new_mark()
        self._signals: list[int] = []
        self._ending: Outcome | BaseException | None = None
        self._alive_at = now()

    def run(self) -> Outcome:
        thread = threading.Thread(target=self._work, name="headway", daemon=True)
        patience = self._job.patience
        with self._forwarding_signals():
            thread.start()
            try:
                block(
                    lambda: self._ending is not None,
                    what="a sign of life",
                    whom="headway's supervising thread",
                    seconds=patience.stall + patience.startup,
                    moved=lambda: self._alive_at,
                    ceiling=math.inf,  # this is the whole run, whose every piece of work has a ceiling
                )
            except BaseException:
                self._signals += [signal.SIGTERM] * 2
                tree.kill(tree.family(self._mark))
                raise
        if isinstance(self._ending, BaseException):
            raise self._ending
        assert self._ending is not None
        return self._ending

    def _work(self) -> None:
        try:
            self._ending = waiting.run(self._supervise())
        except BaseException as error:
            self._ending = error

    async def _supervise(self) -> Outcome:
        job, stopped = self._job, asyncio.get_running_loop().create_future()
        listening = asyncio.ensure_future(self._listen(stopped))
        lock, earlier = None, None
        if folder := job.folder:
            limit = job.patience.stall + _TAKEOVER_SECONDS
            lock, earlier = await offload(lambda: self._take(folder), what=f"the lock of {folder}", seconds=limit)
        try:
            launch = Launch(
                role="keeper",
                module=boot.KEEPER,
                patience=job.patience,
                folder=job.folder,
                environment={tree.LINEAGE: self._mark},
                descriptors=[lock.descriptor] if lock else [],
            )
            supervisor = Supervisor(launch, job, self._relay, stop_seconds=keeper.STOP_SECONDS + 1)
            try:
                outcome = await supervisor.run(stopped)
            except HeadwayError as error:
                outcome = Outcome(error.exit_code, str(error))
            if folder:
                with contextlib.suppress(OSError, OverdueError):
                    await offload(lambda: _sign_off(folder, outcome, earlier), what="status.json", seconds=2)
        finally:
            if lock:
                lock.close()
        await self._at_end(outcome)
        listening.cancel()
        return outcome

    async def _listen(self, stopped: asyncio.Future[int]) -> None:
        while True:
            self._alive_at = now()
            if self._signals and not stopped.done():
                stopped.set_result(self._signals[0])
            if len(self._signals) > 1:
                tree.kill(tree.family(self._mark))
            await waiting.pause()

    def _take(self, folder: Path) -> tuple[Lock, bytes | None]:
        """Lock the folder, and return the status that it had. What a dead holder left running is ended."""
        RunFolder(folder).claim()
        try:
            lock = Lock(folder)
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error.strerror}. Choose another `out`.") from None

        try:
            # A reader of the status holds the lock for an instant, and a dead holder's keeper for a moment.
            with contextlib.suppress(OverdueError):
                block(lock.try_take, what="the lock", whom="its holder", seconds=0.3)
            holder = lock.holder()
            here = holder.get("host") == socket.gethostname()
            if not lock.try_take() and (not here or _is_running(holder["pid"])):
                raise InputError(
                    f"{folder} is in use by pid {holder.get('pid', 'unknown')} on {holder.get('host', 'this host')}. "
                    "Stop that run, or choose another `out`."
                )
            if here and not _is_running(holder["pid"]):
                block(
                    lambda: tree.kill(tree.family(holder["lineage"])) and lock.try_take(),
                    what="the lock",
                    whom=f"what pid {holder['pid']} left running",
                    seconds=_TAKEOVER_SECONDS,
                )
            earlier = (folder / "status.json").read_bytes() if (folder / "status.json").is_file() else None
            with contextlib.suppress(OSError):  # a full disk is diagnosed at the first write that matters
                status.write(folder, "starting")
                lock.sign(self._mark)
                output.rotate(folder / "logs")
        except BaseException:
            lock.close()
            raise
        return lock, earlier

    @contextlib.contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        handlers = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), self._on_stop)
        handlers[signal.SIGTSTP] = self._on_suspend
        if threading.current_thread() is not threading.main_thread():
            handlers = {}
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup
            handlers.pop(signal.SIGHUP, None)
        earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_stop(self, number: int, _: FrameType | None) -> None:
        self._signals.append(number)

    def _on_suspend(self, number: int, _: FrameType | None) -> None:
        """Ctrl-Z reaches only this process, because the others have sessions of their own."""
        processes = tree.family(self._mark)
        tree.send(processes, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        tree.send(reversed(processes), signal.SIGCONT)


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return tree.is_alive(psutil.Process(pid))
    return False


def _sign_off(folder: Path, outcome: Outcome, earlier: bytes | None) -> None:
    if outcome.exit_code == InputError.exit_code and earlier is not None:
        files.replace_file(folder / "status.json", earlier, durable=False)  # a refusal leaves the run as it was
    elif outcome.exit_code == InputError.exit_code and not (folder / "run.json").exists():
        RunFolder(folder).discard_if_unused()
    else:
        status.write(folder, status.state_for(outcome.exit_code), message=outcome.message)
