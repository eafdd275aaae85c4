"""The tensors that hold a hybrid model's recurrent states. The scheduler says which slot is whose."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from headway.models.attention import State
from headway.models.devices import upload
from headway.models.state_forks import joined


class StateCache:
    """Each mixer's state for every slot, [slots, ...]. A layer is allocated at its first write."""

    def __init__(self, device: torch.device) -> None:
        self._layers: list[State] = []
        self._device = device
        self._slots = 0

    def grow(self, slots: int) -> None:
        """Enlarge every layer to this many slots, keeping what it holds."""
        for layer in self._layers:
            for name, old in layer.items():
                layer[name] = self._allocate(old, slots)
                layer[name][: self._slots] = old
        self._slots = slots

    def store(self, slots: list[int], states: list[list[State]]) -> None:
        """Put some sequences' states, each a list by layer, into these slots."""
        index = upload(np.array(slots, np.int64), self._device)
        for layer, rows in enumerate(zip(*states, strict=True)):
            self.write(layer, index, joined(list(rows)))

    def states_of(self, slot: int) -> list[State]:
        """Return one slot's state in each layer. They share the cache's memory."""
        return [{name: buffer[slot : slot + 1] for name, buffer in layer.items()} for layer in self._layers]

    def copy(self, sources: list[int], targets: list[int]) -> None:
        source, target = upload(np.array([sources, targets], np.int64), self._device)
        for layer in range(len(self._layers)):
            self.write(layer, target, self.read(layer, source))

    def read(self, layer: int, slots: Tensor) -> State:
        """Return a copy of one layer's state in these slots, [rows]."""
        return {name: buffer.index_select(0, slots) for name, buffer in self._layers[layer].items()}

    def write(self, layer: int, slots: Tensor, state: State) -> None:
        if layer == len(self._layers):
            self._layers.append({name: self._allocate(tensor, self._slots) for name, tensor in state.items()})
        for name, buffer in self._layers[layer].items():
            buffer.index_copy_(0, slots, state[name].to(buffer.dtype))

    def _allocate(self, like: Tensor, slots: int) -> Tensor:
        buffer = like.new_empty(slots, *like.shape[1:])
        buffer[0] = 0  # the scratch slot, which idle rows read. NaN there would upset a mixture of experts' routing
        return buffer
