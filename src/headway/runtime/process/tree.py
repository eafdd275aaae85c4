"""Find, measure and end a process together with everything that it started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

LINEAGE = "HEADWAY_LINEAGE"  # inherited by every descendant, so it finds those that left their parent and session
# Options of prctl(2).
_SET_PDEATHSIG = 1
_SET_CHILD_SUBREAPER = 36
_SET_PTRACER = 0x59616D61

_LISTS_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children").exists()
_GONE = (psutil.Error, OSError)


def new_mark() -> str:
    """Return a random tag to add to LINEAGE, by which `family` finds a process and its descendants."""
    return secrets.token_hex(8)


def die_with_parent() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def wake_when_orphaned() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def let_parent_inspect() -> None:
    """Allow the py-spy that our parent starts to read this process, where Yama restricts ptrace."""
    _prctl(_SET_PTRACER, os.getppid())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def descendants(pid: int) -> list[psutil.Process]:
    found: list[psutil.Process] = []
    with contextlib.suppress(*_GONE):
        if not _LISTS_CHILDREN:
            return psutil.Process(pid).children(recursive=True)
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(*_GONE):
                for child in map(int, listing.read_text().split()):
                    with contextlib.suppress(*_GONE):
                        found += [psutil.Process(child), *descendants(child)]
    return found


def family(mark: str, leader: int | None = None) -> list[psutil.Process]:
    """Return the live processes that carry the mark or share the leader's session, and their descendants."""
    found: dict[int, psutil.Process] = {}
    for pid in psutil.pids():
        with contextlib.suppress(*_GONE):
            process = psutil.Process(pid)
            if pid in found:
                continue
            if os.getsid(pid) == leader or mark in _marks_of(process):
                found |= {member.pid: member for member in (process, *descendants(pid))}
    return [process for process in found.values() if is_alive(process)]


def _marks_of(process: psutil.Process) -> list[str]:
    lineage: str = process.environ().get(LINEAGE, "")
    return lineage.split(".")


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(*_GONE):
            process.send_signal(number)


def kill(processes: list[psutil.Process]) -> bool:
    """Kill the processes, and return whether there were none."""
    send(processes, signal.SIGSTOP)  # so that none starts a child or reacts to another's death meanwhile
    send(processes, signal.SIGKILL)
    return not processes


def reap_orphans(spare: int | None) -> None:
    """Collect adopted children that have exited, except the one whose exit someone else awaits."""
    for process in descendants(os.getpid()):
        with contextlib.suppress(*_GONE):
            if process.pid != spare and process.status() == psutil.STATUS_ZOMBIE:
                os.waitpid(process.pid, os.WNOHANG)


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process is alive.

    One whose main thread has exited still counts while other threads hold its memory and files.
    """
    with contextlib.suppress(*_GONE):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(*_GONE):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def activity(process: psutil.Process) -> tuple[float, int]:
    """Return the CPU seconds used and the bytes moved by a process and its descendants."""
    cpu, moved = 0.0, 0
    for member in (process, *descendants(process.pid)):
        with contextlib.suppress(*_GONE, AttributeError):  # not every system counts I/O
            cpu += sum(member.cpu_times()[:4])  # user and system time, its own and its children's
            io = member.io_counters()
            moved += max(io.read_chars, io.read_bytes) + io.write_chars
    return cpu, moved


def memory_over(process: psutil.Process, limit: float) -> int | None:
    """Return the resident memory of a process and its descendants, if it is over the limit."""
    members = [process, *descendants(process.pid)]
    # RSS is quick to read, but counts pages shared by forks again and again. So PSS must confirm it.
    measures: list[Callable[[psutil.Process], int]] = [
        lambda p: p.memory_info().rss,
        lambda p: p.memory_full_info().pss,
    ]
    for measure in measures:
        total = 0
        for member in members:
            with contextlib.suppress(*_GONE):
                total += measure(member)
        if total <= limit:
            return None
    return total
