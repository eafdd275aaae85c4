"""CUDA graphs. As on a GPU, a graph holds addresses and constants, and a capture computes nothing that lasts."""

import ctypes
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import simcuda
from simcuda import device
from simcuda.device import mapped, on_host, state, tensors_in

_capturing = ctypes.c_int64.in_dll(simcuda.shim, "sim_capturing")
_HEADER_BYTES = 64
_graphs = weakref.WeakSet()


class Pool:
    """Memory that stays reserved for as long as a graph uses it: the most that any of them needs."""

    reserved = None

    def reserve(self, size):
        if self.reserved is None or size > len(self.reserved):
            self.reserved = None
            self.reserved = torch.empty(size, dtype=torch.uint8, device="cuda")


class CUDAGraph:
    def __init__(self):
        self.broken = False
        self._kernels, self._undo, self._outside = [], [], {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert torch.cuda.current_stream() is not torch.cuda.default_stream(), "CUDA graphs need a side stream"
        if not _graphs:
            simcuda.shim.sim_free_graph_blocks()
        _graphs.add(self)
        self._pool, self._live, self._peak = pool or Pool(), device.live.value, device.peak.value
        device.peak.value = self._live
        state.capture, _capturing.value = self, 1

    def before_writing(self, tensors):
        self._undo += [(on_host(x), on_host(x).clone()) for x in tensors if x.is_cuda and not _made_in_a_capture(x)]

    def record(self, function, args, kwargs, result):
        def by_address(tensor):
            if tensor.is_cpu:
                return tensor.clone()  # a scalar, whose value is now fixed
            if not _made_in_a_capture(tensor):
                self._outside[tensor.untyped_storage()._cdata] = StorageWeakRef(tensor.untyped_storage())
            return on_host(tensor)

        self._kernels.append((function, *mapped(by_address, (args, kwargs, tensors_in(result)))))

    def capture_end(self):
        state.capture, _capturing.value = None, 0
        while self._undo:
            torch.Tensor.copy_(*self._undo.pop())
        needed, device.peak.value = device.peak.value - self._live, self._peak
        if self.broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._pool.reserve(needed)

    def replay(self):
        if any(storage.expired() for storage in self._outside.values()):
            state.error = "CUDA error: an illegal memory access was encountered (a graph used memory that was freed)"
        if state.error:
            raise RuntimeError(state.error)
        for function, args, kwargs, outputs in self._kernels:
            for output, value in zip(outputs, tensors_in(device.compute(function, args, kwargs)), strict=True):
                output.copy_(value)
        device.launches["graph"] += 1


def _made_in_a_capture(tensor):
    return bool(ctypes.c_int64.from_address(tensor.untyped_storage().data_ptr() - _HEADER_BYTES).value)
