"""Named tensors to and from safetensors files, a piece at a time so that memory stays low and progress shows."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from headway.core.errors import InputError
from headway.core.progress import tick
from headway.store.files import write_durably

_SHARD_BYTES = 256 << 20


def save(tensors: Mapping[str, Tensor], folder: Path, stem: str) -> dict[str, int]:
    """Write the tensors, and return each file's CRC-32."""
    shards: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(name)
        room -= tensor.nbytes
    checksums = {}
    for number, names in enumerate(shards):
        data = safetensors.torch.save({name: tensors[name].detach().cpu().contiguous() for name in names})
        tick()
        file = f"{stem}-{number:05}.safetensors"
        checksums[file] = write_durably(folder / file, data)
    return checksums


@torch.no_grad()
def load_into(tensors: Mapping[str, Tensor], folder: Path, stem: str) -> None:
    """Fill every one of the tensors. Raises InputError rather than leave any as it was."""
    missing = set(tensors)
    for path in sorted(folder.glob(f"{stem}-*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            for name in missing & set(file.keys()):
                if (stored := file.get_tensor(name)).shape == tensors[name].shape:
                    tensors[name].copy_(stored)
                    missing.remove(name)
                tick()
    if missing:
        raise InputError(f"{folder} does not fit this model: it has no {min(missing)} of the right shape.")
