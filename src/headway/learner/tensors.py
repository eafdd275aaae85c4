"""Named tensors to and from safetensors files, a piece at a time so that memory stays low and progress shows.

Files always hold whole tensors, so any number of learners reads what any other number wrote.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from headway.distributed.process_group import ProcessGroup
from headway.errors import InputError
from headway.store.files import write_durably
from headway.utils.progress import tick

_FILE_BYTES = 256 << 20


class LocalTensor(NamedTuple):
    """A tensor, or this learner's rows of one that has `rows` in all."""

    tensor: Tensor
    rows: int | None = None

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor."""
        return self.tensor.shape if self.rows is None else torch.Size([self.rows, *self.tensor.shape[1:]])


def layout(
    tensors: Mapping[str, LocalTensor], stem: str, together: Callable[[str], str] = lambda name: name
) -> dict[str, list[str]]:
    """Return the names of the tensors that go in each file. The result is the same on every learner.

    Adjacent names for which `together` gives the same key are kept in one file.
    """
    files: list[list[str]] = []
    room = 0
    for _, neighbours in itertools.groupby(tensors, key=together):
        names = list(neighbours)
        size = sum(tensors[name].shape.numel() * tensors[name].tensor.element_size() for name in names)
        if size > room:
            files.append([])
            room = _FILE_BYTES
        files[-1] += names
        room -= size
    return {f"{stem}-{number:05}.safetensors": names for number, names in enumerate(files)}


@torch.no_grad()
def save(
    tensors: Mapping[str, LocalTensor],
    folder: Path,
    files: Mapping[str, list[str]],
    ranks: ProcessGroup,
    dtypes: Mapping[str, torch.dtype] | None = None,
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> dict[str, int]:
    """Write the tensors, with the learners taking the files in turn. Return the CRC-32 of each that this one wrote."""
    checksums = {}
    for number, (file, names) in enumerate(files.items()):
        ours = number % ranks.size == ranks.rank
        content = {}
        for name in names:
            tensor, rows = tensors[name]
            whole = tensor if rows is None else ranks.whole(tensor, rows)
            if ours:
                content[name] = whole.detach().to("cpu", dtypes[name] if dtypes else None)
        if ours:
            data = safetensors.torch.save(
                {name: x.contiguous() for name, x in convert(content).items()}, {"format": "pt"}
            )
            tick()
            checksums[file] = write_durably(folder / file, data)
    return checksums


@torch.no_grad()
def load_into(tensors: Mapping[str, LocalTensor], folder: Path, stem: str, ranks: ProcessGroup) -> None:
    """Fill every one of the tensors from the folder's files. Raises InputError rather than leave any as it was."""
    missing = set(tensors)
    for path in sorted(folder.glob(f"{stem}-*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            keys = set(file.keys())
            for name in sorted(missing):
                key = name if name in keys else text_only_name(name)
                if key not in keys:
                    continue
                tensor, rows = tensors[name]
                stored = file.get_tensor(key)
                if stored.shape == tensors[name].shape:
                    tensor.copy_(stored if rows is None else stored[ranks.rows(rows)])
                    missing.remove(name)
                tick()
    if missing:
        raise InputError(f"{folder} does not fit this model: it has no {min(missing)} of the right shape.")


def stored_names(folder: Path, stem: str) -> set[str]:
    names: set[str] = set()
    for path in folder.glob(f"{stem}-*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names.update(file.keys())
    return names


def text_only_name(name: str) -> str:
    """Return a tensor's name in the checkpoints of releases that loaded only a multimodal model's language model."""
    return re.sub(r"\.(language|text)_model\.", ".", name, count=1)
