"""NCCL, as a gloo group of its own beside the one for CPU tensors. It notes what each collective carries."""

import inspect

import torch
import torch.distributed as dist

from simcuda.device import mapped, on_host, state, tensors_in

collectives = []  # the name, dtype and bytes of each that has been launched
_group = None


class _Backend:
    def _get_sequence_number_for_group(self):
        return len(collectives)


def _init_process_group(backend, _own=dist.init_process_group, **options):
    global _group
    _own("gloo", **options)
    if "nccl" in backend:
        _group = dist.new_group(backend="gloo", timeout=options["timeout"])


def _get_backend(group, device, _own=dist.ProcessGroup._get_backend):
    return _Backend() if device.type == "cuda" and _group else _own(group, device)


def _over_gloo(name):
    own = getattr(dist, name)

    def collective(*args, **kwargs):
        arguments = inspect.signature(own).bind(*args, **kwargs).arguments
        tensors = tensors_in(dict(arguments))
        if not tensors[0].is_cuda:
            return own(*args, **kwargs)
        collectives.append((name, tensors[-1].dtype, max(tensor.nbytes for tensor in tensors)))
        if not state.hung:  # or else the host launches it, and the device never gets there
            own(**mapped(on_host, dict(arguments)) | {"group": _group, "async_op": False})
        return None

    return collective


dist.init_process_group = _init_process_group
dist.ProcessGroup._get_backend = _get_backend
for _name in (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
):
    if hasattr(dist, _name):
        setattr(dist, _name, _over_gloo(_name))
torch.distributed.is_nccl_available = lambda: True
