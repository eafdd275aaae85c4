"""Choose a device and a precision, copy arrays to the device, and find out who else is using its memory."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import psutil
import torch
from numpy.typing import NDArray

from headway.errors import InputError
from headway.utils import machine
from headway.utils.text import gigabytes

_WORTH_NAMING = 256 << 20  # bytes of a GPU's memory, from which another process is mentioned
_OUT_OF_MEMORY = re.compile(
    "out.of.memory|can(no|')t allocate memory|bad_alloc"
    "|alloc(ation)?_failed"  # cuBLAS and cuDNN
    "|failed to cuda (host )?(c|m)?alloc",  # NCCL
    re.IGNORECASE,
)


def choose_device(name: str, setting: str = "device") -> torch.device:
    """Return the device that a name such as "auto" means. Raises InputError, naming `setting`, for a missing GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda:0" if name == "cuda" else name)
    if device.type == "cuda":
        installed = torch.cuda.device_count()
        count = installed if torch.cuda.is_available() else 0
        if device.index >= count:
            advice = unusable_gpus() or "Choose another."
            raise InputError(f'{setting} is "{name}", but torch {torch.__version__} can use {count} GPUs. {advice}')
    return device


def unusable_gpus() -> str | None:
    """Return the cause and the fix, if this machine has GPUs and torch cannot use them."""
    if torch.cuda.is_available() or not machine.installed_gpus():
        return None
    if not torch.version.cuda:
        return "This machine has a GPU, but this build of torch has no CUDA. Install one that has."
    return (
        f"This machine has a GPU, but torch cannot start CUDA {torch.version.cuda}, usually because the driver is too "
        "old. Update the driver, or install a torch built for the CUDA version that `nvidia-smi` shows."
    )


def use(device: torch.device) -> None:
    """Make this the process's device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for about a second at each new shape


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_properties(device).name if device.type == "cuda" else "CPU"


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return the array on the device. From pinned memory, the host need not wait for the GPU's queue to drain."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def release_memory() -> None:
    """Hand what torch holds in reserve back to the driver."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the named dtype. "auto" is bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    has_bfloat16 = any(features.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32


def capacity(device: torch.device) -> int:
    """Return the device's whole memory. Plans that used what is free just now would not be repeatable."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else machine.memory_bytes()


def is_out_of_memory(error: BaseException) -> bool:
    by_text = isinstance(error, RuntimeError | OSError) and bool(_OUT_OF_MEMORY.search(str(error)))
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
    """Return a notice that names the other processes with much of a GPU's memory. held: bytes, by pid."""
    others = []
    for pid, size in held.items():
        if pid != os.getpid() and size >= _WORTH_NAMING:
            name = "outside this container"
            with contextlib.suppress(psutil.Error):
                name = psutil.Process(pid).name()
            others.append(f"pid {pid} ({name}) holds {gigabytes(size)}")
    return f"Other processes are using {device}: {'; '.join(others)}." if others else None
