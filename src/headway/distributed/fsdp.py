"""A model's weights, split between the learners by FSDP2."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from headway.distributed.process_group import ProcessGroup
from headway.utils.progress import tick


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a sharded tensor, or any other tensor whole. It shares their memory."""
    to_local = getattr(tensor.detach(), "to_local", tensor.detach)  # only a DTensor has it
    return to_local()


class Shards:
    """Shards a model's weights between the learners, and gathers them whole on request.

    Trained shards are float32. They are gathered in the compute precision, and gradients are summed in float32.
    """

    def __init__(
        self, model: Any, blocks: nn.ModuleList, ranks: ProcessGroup, dtype: torch.dtype, *, offload: bool
    ) -> None:
        """Shard a model that is still mapped from its files, a layer at a time, so that no rank holds all of it."""
        assert ranks.device
        mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        placement = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if offload else OffloadPolicy()
        self._root = model
        self._blocks = list[Any](blocks)
        for module in (*blocks, model):
            for parameter in module.parameters():
                if type(parameter) is nn.Parameter:
                    parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=placement)
            module.register_forward_pre_hook(lambda *_: ranks.announce(), prepend=True)
            module.register_forward_hook(_give_all_a_gradient, prepend=True)
            tick()
        self._gathered = ExitStack()

    def reduce_gradients(self, on: bool) -> None:
        """Switch the reduction of gradients on or off. While it is off, each rank accumulates whole gradients."""
        self._root.set_requires_gradient_sync(on)

    def gather(self) -> None:
        """Hold whole weights until `release`, and run as if FSDP were not there.

        Its hooks would shard the weights again, and they use streams of their own, which a CUDA graph cannot capture.
        """
        self._gathered.close()
        for module in (self._root, *self._blocks):
            module.unshard()
            for hooks in ("_forward_pre_hooks", "_forward_hooks"):
                self._gathered.callback(setattr, module, hooks, getattr(module, hooks))
                setattr(module, hooks, OrderedDict())
            tick()

    def release(self) -> None:
        """Drop every whole copy, which would go stale. This is not a collective."""
        self._gathered.close()
        for module in (self._root, *self._blocks):
            module.reshard()


def _give_all_a_gradient(module: nn.Module, _inputs: object, output: Any) -> None:
    """Start the gathered parameters' gradients at 0, so that unused ones have one too.

    FSDP reduces only the gradients that exist, so a rank's data would otherwise decide the size of a collective.
    """
    if not torch.is_grad_enabled():
        return
    gathered = [p for p in module.parameters() if p.requires_grad and not hasattr(p, "to_local")]

    def fill(_: object = None) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    hidden = output[0] if isinstance(output, tuple) else output
    if not isinstance(hidden, Tensor):  # the root, whose own output the backward pass need not go through
        fill()
    elif hidden.requires_grad:
        hidden.register_hook(fill)
