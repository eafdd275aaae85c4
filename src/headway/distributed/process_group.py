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
_BUCKET = 16 << 20  # elements in one all-reduce of gradients


class ProcessGroup:
    """This learner's rank among all the learners, and the collectives between them. Until `join`, it is alone."""

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self.neighbours = 1  # learners on this machine, this one included
        self.device: torch.device | None = None
        self._store: Any = None
        self._entering = 0  # 1 while `announce` marks a collective that torch has not yet counted

    def listen(self, host: str) -> int:
        """Open the store at which the ranks meet, and return its port.

        The socket is made here because torch's store, left to itself, would listen on every interface.
        """
        listener = socket.create_server((host, 0), backlog=1024)
        port: int = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, timeout=_FOREVER, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, rank: int, size: int, address: tuple[str, int], device: torch.device) -> None:
        """Form the group, and try a collective while a failure is still cheap."""
        self.rank = rank
        self.size = size
        self.device = device
        store = self._store or TCPStore(*address, timeout=_FOREVER)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_FOREVER)
        total = self.sum(torch.full((1,), rank + 1.0, device=device)).item()
        if total != size * (size + 1) / 2:
            raise RuntimeError(f"The trial collective between {size} learners gave {total}.")

    def collectives(self) -> int:
        """Return how many this rank has entered, FSDP's included. Forming the group counts as the first."""
        group: Any = dist.group.WORLD
        if group is None or self.device is None:
            return int(self.size > 1)
        backends = [group._get_backend(kind) for kind in group._device_types if kind.type in ("cpu", self.device.type)]
        launched = sum(int(backend._get_sequence_number_for_group()) for backend in backends)
        return 1 + self._entering + launched

    def announce(self) -> None:
        """Mark the GPU's stream just before a collective. A rank that passes the mark has entered it, and now waits."""
        if self.device and self.device.type == "cuda":
            self._entering = 1
            tick()
            self._entering = 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all ranks, in place, and return it."""
        if self.size > 1:
            self.announce()
            dist.all_reduce(tensor)
            tick()
        return tensor

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum the gradients over all ranks. A parameter is left with no gradient only if no rank has one for it."""
        if self.size == 1 or not parameters:
            return
        has_gradient = torch.tensor([float(parameter.grad is not None) for parameter in parameters])
        ranks_with_gradient = self.sum(has_gradient).tolist()
        buckets: list[list[Tensor]] = []
        room = 0
        for parameter, count in zip(parameters, ranks_with_gradient, strict=True):
            if not count:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if parameter.numel() > room:
                buckets.append([])
                room = _BUCKET
            buckets[-1].append(parameter.grad)
            room -= parameter.numel()
        for bucket in buckets:
            flat = self.sum(torch.cat([gradient.flatten() for gradient in bucket]))
            totals = flat.split([gradient.numel() for gradient in bucket])
            for gradient, total in zip(bucket, totals, strict=True):
                gradient.copy_(total.view_as(gradient))

    def rows(self, total: int) -> slice:
        """Return this rank's rows of a tensor, as FSDP cuts it."""
        each = self._rows_per_rank(total)
        start = min(total, self.rank * each)
        stop = min(total, (self.rank + 1) * each)
        return slice(start, stop)

    def whole(self, piece: Tensor, total: int) -> Tensor:
        """Return the tensor, [total, ...], of which each rank holds its `rows` as `piece`."""
        missing_rows = self._rows_per_rank(total) - len(piece)
        padding = piece.new_zeros(missing_rows, *piece.shape[1:])
        return self.concatenate(torch.cat([piece, padding]), 0)[:total]

    def concatenate(self, tensor: Tensor, dim: int) -> Tensor:
        """Return every rank's tensor, joined along `dim`. Gradients from all ranks flow back to each."""
        return _Concatenate.apply(tensor, dim, self)  # type: ignore[no-any-return, no-untyped-call]

    def _rows_per_rank(self, total: int) -> int:
        return -(-total // self.size)  # rounded up


class _Concatenate(torch.autograd.Function):
    """An all-gather that autograd can go through."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, dim: int, ranks: ProcessGroup) -> Tensor:
        context.dim = dim
        context.ranks = ranks
        tensor = tensor.contiguous()
        pieces = [torch.empty_like(tensor) for _ in range(ranks.size)]
        ranks.announce()
        dist.all_gather(pieces, tensor)
        tick()
        return torch.cat(pieces, dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = context.ranks.sum(gradient.clone(memory_format=torch.contiguous_format))
        return total.chunk(context.ranks.size, context.dim)[context.ranks.rank], None, None
