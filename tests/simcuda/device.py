"""Run each CUDA operator on the CPU, and count what a real GPU would make of it."""

import ctypes
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

import simcuda

on_host = torch.ops.sim.on_host.default
live, peak, capacity = (ctypes.c_int64.in_dll(simcuda.shim, f"sim_{name}") for name in ("live", "peak", "capacity"))
launches = Counter()  # from the host, by operator
syncs = Counter()  # by operator and line of code

_SYNCING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "unique_dim", "_unique2", "unique_consecutive"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # these take indices from the CPU, and copy them over
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
_LIBRARIES = (str(Path(torch.__file__).parent), str(simcuda.HERE))


@dataclass
class State:
    capture: object = None  # the graph being captured
    syncs_forbidden: bool = False
    hung: bool = False  # a kernel never ends: launches still return, and whatever waits for the device does not
    error: str | None = None  # a sticky one, which every later call raises


state = State()


def reset():
    launches.clear()
    syncs.clear()
    peak.value = live.value


def sync(what):
    """Make the host wait for the device."""
    if state.error:
        raise RuntimeError(state.error)
    if state.capture:
        state.capture.broken = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    if state.syncs_forbidden:
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    while state.hung:
        time.sleep(1)
    frame = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    syncs[f"{what} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else f"{what} in backward"] += 1


def mapped(function, value):
    """Return the value, with the function applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, part) for part in value)
    if isinstance(value, dict):
        return {key: mapped(function, part) for key, part in value.items()}
    return value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found


def launch(name, function, args, kwargs, written=()):
    """Run a function of CPU tensors as one kernel. `written` are the tensors that it changes."""
    if state.error:
        raise RuntimeError(state.error)
    tensors = tensors_in((args, kwargs))
    device = _device_of(name, tensors)
    indices_need_host = name in _INDEXING and any(x.dtype == torch.bool or x.is_cpu for x in tensors_in(args[1]))
    if name in _SYNCING or indices_need_host:
        sync(name)
    twins = {id(tensor): on_host(tensor) for tensor in tensors if tensor.is_cuda}
    originals = {id(twins[id(tensor)]): tensor for tensor in tensors if tensor.is_cuda}
    host_args, host_kwargs = mapped(lambda tensor: twins.get(id(tensor), tensor), (args, kwargs))
    unsized = {key: x for key, x in kwargs.items() if isinstance(x, torch.Tensor) and x.is_cuda and not x.numel()}
    host_kwargs |= {key: torch.empty(0, dtype=x.dtype) for key, x in unsized.items()}  # an out= that the kernel sizes

    if state.capture:
        state.capture.before_writing(written)
    result = compute(function, host_args, host_kwargs)
    for key, tensor in unsized.items():
        on_host(tensor.resize_(host_kwargs[key].shape)).copy_(host_kwargs[key])
        originals[id(host_kwargs[key])] = tensor
    result = mapped(lambda tensor: originals[id(tensor)] if id(tensor) in originals else _to(device, tensor), result)
    if state.capture:
        state.capture.record(function, args, kwargs, result)
    elif name != "_local_scalar_dense":
        launches[name] += 1
    return result


def compute(function, args, kwargs):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return function(*args, **kwargs)


def _device_of(name, tensors):
    devices = {x.device for x in tensors if x.is_cuda or (x.ndim and name not in _INDEXING)}
    if len(devices) > 1 and not name.startswith("_foreach") and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")
    return next(tensor.device for tensor in tensors if tensor.is_cuda)


def _to(device, tensor):
    strides = tensor.contiguous().stride() if 0 in tensor.stride() else tensor.stride()
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    on_host(result).copy_(tensor)
    return result


def _in_float32(operator):
    """A GPU adds up a half-precision product in float32. So does a CPU, but most take a hundred times as long."""

    def product(*args, out=None, **kwargs):
        if len(dtypes := {tensor.dtype for tensor in tensors_in(args)}) > 1:
            raise RuntimeError(f"expected the operands of {operator} to have the same dtype, but got {dtypes}")
        plain = getattr(torch, operator._opname.removesuffix("_"))
        result = plain(*mapped(torch.Tensor.float, args), **kwargs).to(args[0].dtype)
        target = args[0] if operator._opname.endswith("_") else out
        return result if target is None else target.resize_(result.shape).copy_(result)

    return product


def launch_operator(operator, *args, **kwargs):
    schema, name = operator._schema.arguments, operator._opname
    args = list(args)
    for number, (value, slot) in enumerate(zip(args, schema, strict=False)):
        if isinstance(value, int | float) and isinstance(slot.type, torch.TensorType):  # torch has unwrapped a scalar
            args[number] = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    given = dict(zip((slot.name for slot in schema), args, strict=False)) | kwargs
    written = [given.get(slot.name) for slot in schema if slot.alias_info and slot.alias_info.is_write]
    half = name in _PRODUCTS and args[0].dtype.itemsize == 2
    return launch(name, _in_float32(operator) if half else operator, args, kwargs, tensors_in(written))


def _copy(target, source, non_blocking=False):
    if target.is_cuda and source.is_cuda:
        return launch("copy_", torch.Tensor.copy_, (target, source), {}, [target])
    # From pageable memory even a non-blocking copy may wait. A graph would keep the host's address, so that is refused.
    if state.capture or not (non_blocking and (source if target.is_cuda else target).is_pinned()):
        sync("upload" if target.is_cuda else "download")
    (on_host(target) if target.is_cuda else target).copy_(on_host(source) if source.is_cuda else source)
    launches["copy_"] += 1
    return target


def _pin_memory(tensor, device=None):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _resize_storage(storage, size, own=torch.UntypedStorage.resize_):
    """FSDP frees and restores its gathered parameters in this way."""
    if storage.device.type != "cuda":
        return own(storage, size)
    torch.ops.sim.resize_storage(storage, size)
    return storage


warnings.filterwarnings("ignore", "Warning only once for all operators")
everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
everything.fallback(launch_operator, "CUDA")
aten.impl("copy_", _copy, "CUDA")
# torch would take these apart on a device that has no kernel for them, and a GPU has one.
for _name in (
    *("_foreach_mul_.Scalar", "_foreach_add_.Scalar", "_foreach_norm.Scalar", "_fused_adamw_.default"),
    *("addmm_.default", "native_layer_norm.default", "native_layer_norm_backward.default"),
):
    _packet, _overload = _name.split(".")
    _operator = getattr(getattr(torch.ops.aten, _packet), _overload)
    aten.impl(
        _operator, lambda *args, _operator=_operator, **kwargs: launch_operator(_operator, *args, **kwargs), "CUDA"
    )
torch.Tensor.pin_memory = _pin_memory
torch.Tensor.is_pinned = lambda tensor, device=None: getattr(tensor.untyped_storage(), "pinned", False)
torch.UntypedStorage.resize_ = _resize_storage
