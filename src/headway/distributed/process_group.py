"""The collectives between learners. Alone, each is the identity."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import TCPStore

from headway.utils.progress import tick

_FOREVER = timedelta(days=7)  # the controller times the ranks, and can say which one is late
_BUCKET = 16 << 20  # elements


class ProcessGroup:
    def __init__(self) -> None:
        self.rank, self.size, self.neighbours = 0, 1, 1
        self.device: torch.device | None = None
        self._store: Any = None
        self._entering = 0

    def listen(self, host: str) -> int:
        """Left to itself, torch's store would listen on every interface."""
        listener = socket.create_server((host, 0), backlog=1024)
        port: int = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, timeout=_FOREVER, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, rank: int, size: int, address: tuple[str, int], device: torch.device) -> None:
        """Form the group, and try a collective while a failure is still cheap."""
        self.rank, self.size, self.device = rank, size, device
        store = self._store or TCPStore(*address, timeout=_FOREVER)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_FOREVER)
        if (total := self.sum(torch.full((1,), rank + 1.0, device=device)).item()) != size * (size + 1) / 2:
            raise RuntimeError(f"The trial collective between {size} learners gave {total}.")

    def collectives(self) -> int:
        """Return how many this rank has entered, FSDP's included. Forming the group counts as the first."""
        group: Any = dist.group.WORLD
        if group is None or self.device is None:
            return int(self.size > 1)
        backends = [group._get_backend(kind) for kind in group._device_types if kind.type in ("cpu", self.device.type)]
        return 1 + self._entering + sum(int(backend._get_sequence_number_for_group()) for backend in backends)

    def announce(self) -> None:
        """Mark the GPU's stream just before a collective. A rank that passes the mark has entered it, and now waits."""
        if self.device and self.device.type == "cuda":
            self._entering = 1
            tick()
            self._entering = 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.announce()
            dist.all_reduce(tensor)
            tick()
        return tensor

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A parameter keeps no gradient only if no rank has one for it."""
        if self.size == 1 or not parameters:
            return
        anywhere = self.sum(torch.tensor([float(p.grad is not None) for p in parameters])).tolist()
        buckets: list[list[Tensor]] = []
        room = 0
        for parameter in (p for p, count in zip(parameters, anywhere, strict=True) if count):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if parameter.numel() > room:
                buckets.append([])
                room = _BUCKET
            buckets[-1].append(parameter.grad)
            room -= parameter.numel()
        for bucket in buckets:
            flat = self.sum(torch.cat([gradient.flatten() for gradient in bucket]))
            for gradient, total in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))

    def rows(self, total: int) -> slice:
        """Return this rank's rows of a tensor, as FSDP cuts it."""
        each = -(-total // self.size)
        return slice(min(total, self.rank * each), min(total, (self.rank + 1) * each))

    def whole(self, piece: Tensor, total: int) -> Tensor:
        """Return the tensor of which each rank holds its `rows`."""
        padding = piece.new_zeros(-(-total // self.size) - len(piece), *piece.shape[1:])
        return self.concatenate(torch.cat([piece, padding]), 0)[:total]

    def concatenate(self, tensor: Tensor, dim: int) -> Tensor:
        """Return every rank's tensor, joined along `dim`. Gradients from all ranks flow back to each."""
        return _Concatenate.apply(tensor, dim, self)  # type: ignore[no-any-return, no-untyped-call]


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, dim: int, ranks: ProcessGroup) -> Tensor:
        context.dim, context.ranks, tensor = dim, ranks, tensor.contiguous()
        pieces = [torch.empty_like(tensor) for _ in range(ranks.size)]
        ranks.announce()
        dist.all_gather(pieces, tensor)
        tick()
        return torch.cat(pieces, dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = context.ranks.sum(gradient.clone(memory_format=torch.contiguous_format))
        return total.chunk(context.ranks.size, context.dim)[context.ranks.rank], None, None
