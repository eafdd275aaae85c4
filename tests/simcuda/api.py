"""`torch.cuda`, for as many simulated GPUs as CUDA_VISIBLE_DEVICES lists. They share one memory."""

import contextlib
import os
import types

import torch
import torch._dynamo  # before CUDA seems to be there, or it would ask the driver questions

from simcuda import device, graphs
from simcuda.device import state

capability = (9, 0)


class Event:
    """Work is done as it is launched, so an event has happened unless the device hangs."""

    def __init__(self, *_, **__):
        self._done = True

    def record(self, stream=None):
        self._done = not state.hung

    def query(self):
        return self._done

    def wait(self, stream=None):
        pass

    def synchronize(self):
        device.sync("an event")


class Stream:
    def __init__(self, *_, **__):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        if state.capture:  # this one joins the capture, and a real one fails unless it is waited for in turn
            state.capture.broken = True

    def synchronize(self):
        device.sync("a stream")


_streams = [Stream()]  # the default, and then those that have been entered


@contextlib.contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def _properties(*_, **__):
    return types.SimpleNamespace(
        name="simulated GPU",
        total_memory=device.capacity.value,
        major=capability[0],
        minor=capability[1],
        multi_processor_count=2,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        clock_rate=1_980_000,
        uuid="0",
    )


def _set_device(chosen):
    torch._C._accelerator_exchangeDevice(chosen if isinstance(chosen, int) else torch.device(chosen).index)


def _device_count():
    return len([name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",") if name])


def _set_sync_debug_mode(mode):
    state.syncs_forbidden = mode in ("error", 2)


vars(torch.cuda).update(
    _lazy_init=lambda: None,
    is_available=lambda: _device_count() > 0,
    is_initialized=lambda: True,
    is_bf16_supported=lambda **_: capability >= (8, 0),
    device_count=_device_count,
    current_device=torch._C._accelerator_getDeviceIndex,
    set_device=_set_device,
    get_device_properties=_properties,
    get_device_capability=lambda *_, **__: capability,
    manual_seed_all=lambda seed: None,
    mem_get_info=lambda *_, **__: (device.capacity.value - device.live.value, device.capacity.value),
    memory_allocated=lambda *_, **__: device.live.value,
    memory_reserved=lambda *_, **__: device.live.value,
    max_memory_allocated=lambda *_, **__: device.peak.value,
    reset_peak_memory_stats=lambda *_, **__: setattr(device.peak, "value", device.live.value),
    empty_cache=lambda: None,
    synchronize=lambda *_, **__: device.sync("synchronize"),
    get_sync_debug_mode=lambda: 2 * state.syncs_forbidden,
    set_sync_debug_mode=_set_sync_debug_mode,
    Event=Event,
    Stream=Stream,
    stream=_on_stream,
    current_stream=lambda *_, **__: _streams[-1],
    default_stream=lambda *_, **__: _streams[0],
    is_current_stream_capturing=lambda: state.capture is not None,
    CUDAGraph=graphs.CUDAGraph,
    graph_pool_handle=graphs.Pool,
)
torch.cuda.amp.common.amp_definitely_not_available = lambda: False
