"""Sample the stacks and CPU time of a running job twice, without changing anything in it."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from headway.doctor import signs, sources
from headway.doctor.case import Case, Process
from headway.errors import InputError
from headway.runtime import waiting
from headway.runtime.process import programs, tree
from headway.runtime.waiting import OverdueError, each, pause
from headway.stacks import read, take
from headway.stacks.read import Frame, Thread
from headway.utils.text import gigabytes

_COMPILERS = {"ninja", "cc1plus", "nvcc", "cicc", "ptxas", "hipcc"}
_FRESH_PAGES = 1000  # more page faults than this between the samples mean that it is allocating
_LOG_TAIL = 2 << 20  # bytes
_UNREADABLE = (psutil.Error, OSError)


def examine(case: Case, pid: int, seconds: float, *, read_logs: bool = True) -> None:
    """Add the process and its descendants to the case, from two samples `seconds` apart. Raises InputError."""
    if pid < 1 or not psutil.pid_exists(pid):
        raise InputError(f"There is no process {pid}. If the job has ended, give its logs instead.")
    members = [member for member in (psutil.Process(pid), *tree.descendants(pid)) if member.pid != os.getpid()]
    case.live = True
    waiting.run(_sample(case, members, seconds))
    case.building = any(other.info["name"] in _COMPILERS for other in psutil.process_iter(["name"]))
    if read_logs:
        _add_logs(case, members)


def _add_logs(case: Case, members: list[psutil.Process]) -> None:
    """Read the end of each file that the processes' standard output or error goes to."""
    links = {Path(f"/proc/{member.pid}/fd/{descriptor}") for member in members for descriptor in (1, 2)}
    for path in {os.path.realpath(link) for link in links}:
        if os.path.isfile(path):
            sources.add_file(case, Path(path), Path(path).name, _LOG_TAIL)


class _Sample(NamedTuple):
    threads: list[Thread]
    cpu_seconds: float
    page_faults: int
    at: float


async def _sample(case: Case, members: list[psutil.Process], seconds: float) -> None:
    async def look(member: psutil.Process) -> _Sample:
        cpu_seconds = 0.0
        page_faults = 0
        with contextlib.suppress(*_UNREADABLE):
            cpu_seconds = sum(member.cpu_times()[:2])  # user and system
            page_faults = _minor_page_faults(member.pid)
        return _Sample(await _threads(case, member), cpu_seconds, page_faults, time.monotonic())

    firsts = await each(members, look, at_once=8)
    await pause(seconds)
    listeners = _listeners()
    lasts = await each(members, look, at_once=8)
    for member, first, last in zip(members, firsts, lasts, strict=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = _describe(case, member, listeners)
            case.processes.append(process)
            process.threads = last.threads
            process.earlier = first.threads
            process.cpu = (last.cpu_seconds - first.cpu_seconds) / (last.at - first.at)
            process.allocating = last.page_faults - first.page_faults > _FRESH_PAGES
    case.notes[:] = dict.fromkeys(case.notes)  # drop repeats


def _minor_page_faults(pid: int) -> int:
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[7])


def _listeners() -> dict[int, int | None]:
    """Return the pid that listens on each TCP port of this machine."""
    with contextlib.suppress(*_UNREADABLE):
        listening = (link for link in psutil.net_connections("tcp") if link.status == "LISTEN")
        return {link.laddr.port: link.pid for link in listening if link.laddr}
    return {}


def _runs_python(member: psutil.Process) -> bool:
    return "python" in member.exe() or "libpython" in Path(f"/proc/{member.pid}/maps").read_text(errors="replace")


async def _threads(case: Case, member: psutil.Process) -> list[Thread]:
    """Return the stacks of a Python process. If they cannot be read, note why in the case."""
    try:
        if not _runs_python(member):
            return []
    except (psutil.AccessDenied, PermissionError):
        pass  # py-spy will say so
    except _UNREADABLE:
        return []
    command = take.py_spy_command(member.pid)
    if command is None:
        case.notes.append("There are no stacks, since py-spy is not installed: `pip install py-spy`.")
        return []
    output = ""
    for _ in range(3):  # without pausing a process, a read can catch it in mid-change
        with contextlib.suppress(OSError, OverdueError, ValueError, LookupError, TypeError):
            _, output = await programs.run([*command, "--json"], what="its stacks", seconds=10)
            threads = read.from_json(json.loads(output))
            signs.note_frameworks(case, output)
            return [
                replace(thread, frames=tuple(_with_source(f, member.pid) for f in thread.frames)) for thread in threads
            ]
    if re.search("ermission|not permitted", output):
        case.notes.append(
            "Reading stacks needs permission to trace the job: use sudo, or give the container SYS_PTRACE."
        )
    else:
        case.notes.append(f"py-spy could not read pid {member.pid}.")
    return []


def _with_source(frame: Frame, pid: int) -> Frame:
    path = os.path.join(f"/proc/{pid}/cwd", frame.file)
    return replace(frame, source=linecache.getline(path, frame.line).strip()) if os.path.isfile(path) else frame


def _describe(case: Case, member: psutil.Process, listeners: dict[int, int | None]) -> Process:
    process = Process(name=f"pid {member.pid}", state=member.status())
    if process.state == psutil.STATUS_ZOMBIE:
        return process
    try:
        _note_rank(case, process, member)
        process.facts.append(gigabytes(member.memory_info().rss))
        _note_connections(process, member, listeners)
        _note_locks(process, member)
    except (psutil.AccessDenied, PermissionError):
        case.notes.append("Ranks, connections and locks are readable only by the job's own user, or with sudo.")
    return process


def _note_rank(case: Case, process: Process, member: psutil.Process) -> None:
    """Take the rank from the environment, unless the process has only inherited it, as a rank's workers do."""
    environment = member.environ()
    parent = member.parent()
    parents_rank = ""
    if parent:
        with contextlib.suppress(*_UNREADABLE):
            parents_rank = parent.environ().get("RANK", "")
    rank = environment.get("RANK") or environment.get("HEADWAY_RANK", "")
    if not rank.isdecimal() or rank == parents_rank:
        return
    process.name = f"rank {rank} (pid {member.pid})"
    process.rank = int(rank)
    case.ranks.add(int(rank))
    local_size = environment.get("LOCAL_WORLD_SIZE", "")
    if local_size.isdecimal() and local_size == environment.get("WORLD_SIZE"):  # every rank is on this machine
        case.world = int(local_size)


def _note_connections(process: Process, member: psutil.Process, listeners: dict[int, int | None]) -> None:
    for link in member.net_connections("tcp"):
        if link.raddr and link.status in ("ESTABLISHED", "SYN_SENT"):
            address = f"{link.raddr.ip}:{link.raddr.port}"
            is_local = link.raddr.ip == link.laddr.ip
            if is_local and (server_pid := listeners.get(link.raddr.port)):
                address += f" (pid {server_pid})"
            process.connections.append(address)


def _note_locks(process: Process, member: psutil.Process) -> None:
    """Note the file locks that the process holds, and who holds the one that it waits for.

    /proc/locks has a line for each holder, and one with an arrow for each process that waits.
    """
    entries = re.findall(r"^\d+: +(-> )?\w+ +\w+ +\w+ +(\d+) \w+:\w+:(\d+)", Path("/proc/locks").read_text(), re.M)
    own = [(arrow, inode) for arrow, pid, inode in entries if int(pid) == member.pid]
    if not own:
        return
    paths = {}
    for file in member.open_files():
        with contextlib.suppress(OSError):
            paths[str(os.stat(file.path).st_ino)] = file.path
    for arrow, inode in own:
        lock = paths.get(inode, inode)
        if not arrow:
            process.facts.append(f"holds the lock {lock}")
            continue
        holders = [pid for waits, pid, other in entries if other == inode and not waits]
        if holders:
            state = "gone, though a child of it may have the file open"
            with contextlib.suppress(psutil.Error):
                state = psutil.Process(int(holders[0])).status()
            process.lock_holder = f"pid {holders[0]} ({state}), which holds {lock}"
