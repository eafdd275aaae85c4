"""A simulated GPU: a device really named "cuda", for a CPU build of torch.

It computes on the CPU, under torch's own CUDA autocast and dispatch, so code takes the branches that it takes on a GPU.

| module | simulates |
|---|---|
| `shim.cpp` | the device, and an allocator that counts bytes and runs out |
| `device` | launches and syncs, both counted; mixed devices, pinned memory, a hung kernel, a sticky error |
| `kernels` | the kernels that only CUDA has, with their constraints: flash attention above all |
| `graphs` | capture and replay: recorded addresses, no work during a capture, no syncs in one |
| `triton_launch` | Triton kernels, in Triton's interpreter or by a stand-in |
| `nccl` | NCCL, over gloo |
| `api` | `torch.cuda`, with streams and events |

It knows nothing of speed, of the order of real streams, of a GPU's own rounding, or of any constraint not written here.
With `SIMCUDA=1`, and `tests/kit/hooks` on PYTHONPATH, every Python process gets it as it imports torch.
"""

import ctypes
import fcntl
import hashlib
import importlib.machinery
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
shim = None


def _torch_folder():
    return Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent


def build():
    """Return the shim for this torch. Building it takes half a minute, once."""
    torch = _torch_folder()
    source = HERE / "shim.cpp"
    digest = hashlib.sha256(source.read_bytes() + f"{torch}{(torch / 'version.py').read_text()}".encode()).hexdigest()
    library = HERE.parents[1] / ".simcuda_cache" / f"shim-{digest[:12]}.so"
    library.parent.mkdir(exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            scratch = library.with_suffix(".partial")
            links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", scratch, f"-I{torch}/include", *links]
            subprocess.run(command, check=True, timeout=600)
            scratch.rename(library)
    return library


def can_run():
    """A CUDA build of torch already has a device of that name."""
    return not (_torch_folder() / "lib" / "libtorch_cuda.so").exists()


def load_shim():
    """This must come before torch's own import."""
    global shim
    os.environ["TRITON_INTERPRET"] = "1"
    shim = ctypes.CDLL(str(build()))


def attach(torch):
    for name in ("device", "kernels", "graphs", "triton_launch", "nccl", "api"):
        importlib.import_module(f"simcuda.{name}")


def show_gpus_to_headway(machine):
    """`headway.utils.machine` finds GPUs without torch, and knows that a CPU build of it can use none."""
    machine.gpus = lambda: machine._visible_gpus() if "CUDA_VISIBLE_DEVICES" in os.environ else ["0"]
