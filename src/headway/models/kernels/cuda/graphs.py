"""CUDA graphs: a step's thousand launches, recorded once and replayed as one."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from headway.utils.progress import tick

State = TypeVar("State", bound=tuple[Tensor, ...])


class CaptureError(RuntimeError):
    """A capture broke off. torch's allocator may be left in a state that only a new process clears."""


class GraphRunner(Generic[State]):
    """Runs a step that works in place on a tuple of tensors, with one graph for each set of their shapes.

    A graph holds addresses, so the runner must be dropped before any other tensor that the step uses is freed or moved.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = _capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()  # the graphs can share it, since none leaves a result there
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, State]] = {}
        self._uncapturable: set[tuple[torch.Size, ...]] = set()

    def has_tried(self, state: State) -> bool:
        """Return whether a step on tensors of these shapes has been captured, or has failed to be."""
        return _shapes(state) in self._graphs or _shapes(state) in self._uncapturable

    def repeat(self, step: Callable[[State], None], state: State, times: int, *, required: bool) -> State:
        """Take the step so many times, and return the tensors that then hold the state.

        A model may read from the device only at some sizes, as a mixture of experts does. Unless a graph is `required`,
        such a size runs without one. So the step must not have changed the state by the time that it reads.
        """
        shapes = _shapes(state)
        if shapes in self._graphs:
            _, captured_state = self._graphs[shapes]
            for target, source in zip(captured_state, state, strict=True):
                target.copy_(source)
        elif shapes not in self._uncapturable:
            try:
                self._graphs[shapes] = self._step_and_capture(step, state), state
                times -= 1
            except RuntimeError as error:
                reads_from_device = not isinstance(error, CaptureError) and "synchronizing CUDA operation" in str(error)
                if required or not reads_from_device:
                    raise
                self._uncapturable.add(shapes)
        graph, state = self._graphs.get(shapes, (None, state))
        for _ in range(times):
            if graph:
                graph.replay()
            else:
                step(state)
            tick()
        return state

    def _step_and_capture(self, step: Callable[[State], None], state: State) -> torch.cuda.CUDAGraph:
        """Take one real step, which compiles and loads whatever a capture could not. Then capture the step."""
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                with _syncs_forbidden():
                    step(state)
                torch.cuda.empty_cache()  # torch cannot give up what it holds in reserve during a capture
                try:
                    # NCCL's watchdog and our own progress thread query events meanwhile.
                    graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                    try:
                        step(state)
                    finally:
                        graph.capture_end()
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    raise CaptureError(f"A CUDA graph could not be captured: {error}") from error
        finally:
            main.wait_stream(self._stream)
        return graph


def _shapes(state: tuple[Tensor, ...]) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in state)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one stream for captures. cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _syncs_forbidden() -> Iterator[None]:
    """Make a step that reads from the device fail now, harmlessly, and not in the middle of a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
