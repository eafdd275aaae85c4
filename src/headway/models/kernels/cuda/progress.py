"""Progress on a GPU, counted as work finishes.

The host runs far ahead of its GPU. If launches counted, a rank whose kernel hangs would seem to have entered the same
collectives as the ranks that wait for it, and any of them might be blamed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import torch


class DeviceProgress:
    """Tracks how far the GPUs have really got.

    The working thread puts marks into the GPUs' streams, and another thread sees which have been passed.
    """

    def __init__(self, devices: Sequence[torch.device], collectives: Callable[[], int]) -> None:
        """collectives() gives how many the host has launched."""
        self._devices = devices
        self._launched = collectives
        self._marks: deque[tuple[list[torch.cuda.Event], int]] = deque()
        self.collectives = collectives()  # those that the GPU has reached

    def mark(self) -> None:
        """Put a mark into each GPU's stream, unless a CUDA graph is being captured."""
        if not torch.cuda.is_current_stream_capturing():
            events = [torch.cuda.current_stream(device).record_event() for device in self._devices]
            self._marks.append((events, self._launched()))

    def advanced(self) -> bool:
        """Return whether the GPUs have passed a mark since the last call. This never blocks."""
        torch.cuda.set_device(self._devices[0])  # a thread starts on GPU 0, and a query would open a context there
        passed = False
        while self._marks and all(event.query() for event in self._marks[0][0]):
            _, self.collectives = self._marks.popleft()
            passed = True
        return passed
