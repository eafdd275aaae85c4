"""Which device, in which precision, and who else is on it."""

from __future__ import annotations

import contextlib
import os

import psutil
import torch

from headway.core import machine
from headway.core.errors import InputError
from headway.core.text import gigabytes

_WORTH_NAMING = 256 << 20


def choose_device(name: str, setting: str = "device") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda:0" if name == "cuda" else name)
    if device.type == "cuda" and device.index >= (count := torch.cuda.device_count()):
        raise InputError(f'{setting} is "{name}", but torch {torch.__version__} sees {count} GPUs. Choose another.')
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware multiplies it; emulated, it is slower than float32."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(features.get(x) for x in ("avx512_bf16", "amx_bf16", "bf16")) else torch.float32


def capacity(device: torch.device) -> int:
    """Return the device's whole memory. Plans that used what is free just now would not be repeatable."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else machine.memory_bytes()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc", "alloc_failed")
    by_text = isinstance(error, RuntimeError | OSError) and any(sign in str(error).lower() for sign in signs)
    return by_text or isinstance(error, MemoryError | torch.OutOfMemoryError)


def other_holders(device: torch.device) -> str | None:
    """Return a notice that names the other processes holding this GPU's memory, if there are any."""
    if device.type != "cuda":
        return None
    try:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        held = {
            process.pid: process.usedGpuMemory or 0 for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        }
    except Exception:  # no driver library, or a partitioned GPU: the notice is a courtesy
        return None
    return describe_holders(str(device), held)


def describe_holders(device: str, held: dict[int, int]) -> str | None:
    others = []
    for pid, size in held.items():
        if pid != os.getpid() and size >= _WORTH_NAMING:
            name = "outside this container"
            with contextlib.suppress(psutil.Error):
                name = psutil.Process(pid).name()
            others.append(f"pid {pid} ({name}) holds {gigabytes(size)}")
    return f"Other processes are using {device}: {'; '.join(others)}." if others else None
