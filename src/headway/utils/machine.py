"""What this machine, or this container, has."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cores() -> int:
    """Return the cores that this process may run on, or its control groups' CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed or 1]
    for folder in _control_groups("cpu"):
        text = _read(folder / "cpu.max")
        if not text:  # version 1 has two files
            text = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        if found := re.fullmatch(r"(\d+)\s(\d+)\s*", text):
            quota, period = map(int, found.groups())
            limits.append(max(1, quota // period))
    return min(limits)


def memory_bytes() -> int:
    """Return the machine's memory, or the lowest limit of this process's control groups."""
    limits = [psutil.virtual_memory().total]
    for folder in _control_groups("memory"):
        text = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        if text.isdigit():
            limits.append(int(text))
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control groups and of their parents, in version 1 or 2."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS  # version 2 names no controllers
            for group in (Path(name), *Path(name).parents):
                yield root / group.relative_to("/")


def gpus() -> list[str]:
    """Return the GPUs that torch would see, as CUDA_VISIBLE_DEVICES names them, without importing it."""
    if importlib.metadata.version("torch").endswith("+cpu"):
        return []
    visible = _visible_gpus()
    return [str(number) for number in range(installed_gpus())] if visible is None else visible


def installed_gpus() -> int:
    """Return how many GPUs the driver has, whether or not torch can use them. It is 0 if all have been hidden."""
    if _visible_gpus() != []:
        with contextlib.suppress(Exception):  # no driver
            import pynvml

            pynvml.nvmlInit()
            return int(pynvml.nvmlDeviceGetCount())
    return 0


def _visible_gpus() -> list[str] | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return None
    return [name for name in visible.split(",") if name and name != "-1"]


def oom_kills() -> int:
    """Return how many processes the kernel has killed for memory since it booted."""
    found = re.search(r"^oom_kill (\d+)", _read(Path("/proc/vmstat")), re.M)
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
