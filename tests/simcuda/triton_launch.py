"""Triton kernels on the simulated device.

Triton's interpreter takes milliseconds for each program, which is too slow for a whole run. So unless `interpret` is
set, or SIMCUDA_INTERPRET=1, the two kernels of paged attention are stood in for by torch, on the same arguments.
"""

import os

import torch
from triton.runtime import interpreter

from simcuda.device import launch, mapped, tensors_in

interpret = os.environ.get("SIMCUDA_INTERPRET") == "1"


def attend_split(queries, keys, values, table, lengths, partials, logsumexps, scale, stride, window, *, SOFTCAP, **_):
    """The first split takes all of a row's tokens."""
    partials.zero_()
    logsumexps.fill_(-1e30)
    for row, length in enumerate(lengths.tolist()):
        pages, visible = table[row, : -(-length // keys.shape[2])], slice(max(0, length - window), length)
        key, value = (cache[pages].transpose(0, 1).flatten(1, 2)[:, visible].float() for cache in (keys, values))
        scores = queries[row].float().view(len(key), -1, key.shape[2]) @ key.mT * scale
        scores = SOFTCAP * (scores / SOFTCAP).tanh() if SOFTCAP else scores
        partials[row, :, 0] = (scores.softmax(-1) @ value).flatten(0, 1)
        logsumexps[row, :, 0] = scores.logsumexp(-1).flatten()


def join_splits(partials, logsumexps, outputs, *_, **__):
    outputs.copy_((partials * logsumexps.softmax(-1)[..., None]).sum(-2))


STAND_INS = {"attend_split": attend_split, "join_splits": join_splits}


def _run(kernel, *args, grid, warmup, _own=interpreter.InterpretedFunction.run, **kwargs):
    def interpreted(*args, **kwargs):
        """The interpreter cannot multiply bfloat16, so it gets float32 copies."""
        wide = mapped(lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, args)
        _own(kernel, *wide, grid=grid, warmup=warmup, **kwargs)
        for tensor, copy in zip(tensors_in(args), tensors_in(wide), strict=True):
            tensor.copy_(copy)

    if not all(tensor.is_cuda for tensor in tensors_in(args)):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    name = kernel.fn.__name__
    launch(name, interpreted if interpret else STAND_INS.get(name, interpreted), args, kwargs)


interpreter.InterpretedFunction.run = _run
