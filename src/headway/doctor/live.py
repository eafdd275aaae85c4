"""Look at a running job, twice, and change nothing."""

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
_FRESH_PAGES = 1000
_LOG_TAIL = 2 << 20
_UNREADABLE = (psutil.Error, OSError)


def examine(case: Case, pid: int, seconds: float, *, read_logs: bool = True) -> None:
    """Add the process and its descendants to the case. Raises InputError."""
    if pid < 1 or not psutil.pid_exists(pid):
        raise InputError(f"There is no process {pid}. If the job has ended, give its logs instead.")
    members = [member for member in (psutil.Process(pid), *tree.descendants(pid)) if member.pid != os.getpid()]
    case.live = True
    waiting.run(_sample(case, members, seconds))
    case.building = any(other.info["name"] in _COMPILERS for other in psutil.process_iter(["name"]))
    outputs = {Path(f"/proc/{member.pid}/fd/{number}") for member in members for number in (1, 2)}
    for path in {os.path.realpath(link) for link in outputs} if read_logs else ():
        if os.path.isfile(path):
            sources.add_file(case, Path(path), Path(path).name, _LOG_TAIL)


class _Look(NamedTuple):
    threads: list[Thread]
    cpu: float
    page_faults: int
    at: float


async def _sample(case: Case, members: list[psutil.Process], seconds: float) -> None:
    async def look(member: psutil.Process) -> _Look:
        used, faults = 0.0, 0
        with contextlib.suppress(*_UNREADABLE):
            used = sum(member.cpu_times()[:2])
            faults = int(Path(f"/proc/{member.pid}/stat").read_bytes().rpartition(b")")[2].split()[7])
        return _Look(await _threads(case, member), used, faults, time.monotonic())

    firsts = await each(members, look, at_once=8)
    await pause(seconds)
    owners = {}
    with contextlib.suppress(*_UNREADABLE):
        listeners = (link for link in psutil.net_connections("tcp") if link.status == "LISTEN")
        owners = {link.laddr.port: link.pid for link in listeners if link.laddr}
    for member, first, last in zip(members, firsts, await each(members, look, at_once=8), strict=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            case.processes.append(process := _describe(case, member, owners))
            process.threads, process.earlier = last.threads, first.threads
            process.cpu = (last.cpu - first.cpu) / (last.at - first.at)
            process.allocating = last.page_faults - first.page_faults > _FRESH_PAGES
    case.notes[:] = dict.fromkeys(case.notes)


async def _threads(case: Case, member: psutil.Process) -> list[Thread]:
    try:
        if "python" not in member.exe() and "libpython" not in Path(f"/proc/{member.pid}/maps").read_text(
            errors="replace"
        ):
            return []
    except (psutil.AccessDenied, PermissionError):
        pass  # py-spy will say so
    except _UNREADABLE:
        return []
    if (command := take.py_spy_command(member.pid)) is None:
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


def _describe(case: Case, member: psutil.Process, owners: dict[int, int | None]) -> Process:
    process = Process(name=f"pid {member.pid}", state=member.status())
    if process.state == psutil.STATUS_ZOMBIE:
        return process
    try:
        environment, parent = member.environ(), member.parent()
        inherited = ""
        with contextlib.suppress(*_UNREADABLE):
            inherited = parent.environ().get("RANK", "") if parent else ""
        if (rank := environment.get("RANK") or environment.get("HEADWAY_RANK", "")).isdecimal() and rank != inherited:
            process.name, process.rank = f"rank {rank} (pid {member.pid})", int(rank)
            case.ranks.add(int(rank))
            if (local := environment.get("LOCAL_WORLD_SIZE", "")).isdecimal() and local == environment.get(
                "WORLD_SIZE"
            ):
                case.world = int(local)
        process.facts.append(gigabytes(member.memory_info().rss))
        for link in member.net_connections("tcp"):
            if link.raddr and link.status in ("ESTABLISHED", "SYN_SENT"):
                owner = owners.get(link.raddr.port) if link.raddr.ip == link.laddr.ip else None
                process.connections.append(f"{link.raddr.ip}:{link.raddr.port}" + (f" (pid {owner})" if owner else ""))
        _note_locks(process, member)
    except (psutil.AccessDenied, PermissionError):
        case.notes.append("Ranks, connections and locks are readable only by the job's own user, or with sudo.")
    return process


def _note_locks(process: Process, member: psutil.Process) -> None:
    """/proc/locks has a line for each holder, and one with an arrow for each process that waits."""
    entries = re.findall(r"^\d+: +(-> )?\w+ +\w+ +\w+ +(\d+) \w+:\w+:(\d+)", Path("/proc/locks").read_text(), re.M)
    if not (own := [(arrow, inode) for arrow, pid, inode in entries if int(pid) == member.pid]):
        return
    paths = {}
    for file in member.open_files():
        with contextlib.suppress(OSError):
            paths[str(os.stat(file.path).st_ino)] = file.path
    for arrow, inode in own:
        if not arrow:
            process.facts.append(f"holds the lock {paths.get(inode, inode)}")
        elif holder := next((pid for waits, pid, other in entries if other == inode and not waits), None):
            state = "gone, though a child of it may have the file open"
            with contextlib.suppress(psutil.Error):
                state = psutil.Process(int(holder)).status()
            process.lock_holder = f"pid {holder} ({state}), which holds {paths.get(inode, inode)}"
