"""A network's weights, split between the learners by FSDP2."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from headway.core.progress import tick
from headway.distributed.process_group import ProcessGroup


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a sharded tensor, or any other tensor whole. It shares their memory."""
    return getattr(tensor.detach(), "to_local", tensor.detach)()


class Shards:
    def __init__(
        self, model: Any, blocks: nn.ModuleList, ranks: ProcessGroup, dtype: torch.dtype, *, offload: bool
    ) -> None:
        """Take a model that is still mapped from its files, a layer at a time, so that no rank ever holds all of it."""
        assert ranks.device
        mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        policy = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if offload else OffloadPolicy()
        self._root, self._blocks = model, list[Any](blocks)
        for module in (*blocks, model):
            for parameter in module.parameters():
                if type(parameter) is nn.Parameter:
                    parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
            fully_shard(module, mesh=mesh, offload_policy=policy)
            tick()
        model.set_reduce_scatter_unused_params(True)  # or else a rank's data would decide a collective's size
        self._gathered = False

    def gather(self) -> None:
        """Hold whole weights until `release`."""
        self._gathered = True
        for module in (self._root, *self._blocks):
            module.unshard()
            tick()
        for block in self._blocks:
            block.set_reshard_after_forward(False)

    def release(self) -> None:
        """Drop every whole copy, which would go stale. This is no collective."""
        for block in self._blocks if self._gathered else ():
            block.set_reshard_after_forward(True)
        for module in (self._root, *self._blocks):
            module.reshard()
        self._gathered = False
