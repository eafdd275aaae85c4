"""What this machine, or this container, has."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """Return the machine's memory, or the lowest limit of this process's control groups."""
    limits = [psutil.virtual_memory().total]
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):
            for group in (Path(name), *Path(name).parents):
                folder = _CGROUPS / controller / group.relative_to("/")
                text = _read(folder / ("memory.limit_in_bytes" if controller else "memory.max")).strip()
                limits += [int(text)] if text.isdigit() else []
    return min(limits)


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
    return None if visible is None else [name for name in visible.split(",") if name and name != "-1"]


def oom_kills() -> int:
    """Return how many processes the kernel has killed for memory since it booted."""
    found = re.search(r"^oom_kill (\d+)", _read(Path("/proc/vmstat")), re.M)
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
