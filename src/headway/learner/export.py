"""Write the policy as PEFT, transformers and vLLM load it, from any number of learners, without disturbing it."""

from __future__ import annotations

import copy
import functools
import re
from pathlib import Path

import torch
from transformers.core_model_loading import revert_weight_conversion

from headway.distributed.fsdp import local
from headway.distributed.process_group import ProcessGroup
from headway.learner import tensors
from headway.learner.tensors import LocalTensor
from headway.models.policy import PolicyModel
from headway.store import files


def held(tensor: torch.Tensor) -> LocalTensor:
    return LocalTensor(local(tensor), len(tensor) if hasattr(tensor, "to_local") else None)


def write(policy: PolicyModel, folder: Path, ranks: ProcessGroup, dtype: torch.dtype) -> None:
    """An adapter is always written in float32."""
    folder.parent.mkdir(exist_ok=True)  # but never the run folder, which may have been moved
    folder.mkdir(exist_ok=True)
    if policy.adapter:
        named = {f"base_model.model.{name.replace('.default', '')}": held(p) for name, p in policy.trained.items()}
        tensors.save(named, folder, {"adapter_model.safetensors": list(named)}, ranks)
        if not ranks.rank:
            policy.adapter.peft_config["default"].save_pretrained(folder)
        return
    model = policy.model
    stored = model.state_dict().keys()
    named = {name: held(x) for name, x in (*model.named_parameters(), *model.named_buffers()) if name in stored}
    layout = tensors.layout(named, "model", together=_layer_of)
    # transformers renames and fuses weights as it loads them, and vLLM reads only the checkpoint's own names.
    as_stored = functools.partial(revert_weight_conversion, model)
    tensors.save(named, folder, layout, ranks, dtype, convert=as_stored)
    if not ranks.rank:
        weight_map: dict[str, str] = {}
        for file, names in layout.items():
            shapes = {name: torch.empty(named[name].shape, device="meta") for name in names}
            weight_map |= dict.fromkeys(as_stored(shapes), file)
        index = {"metadata": {}, "weight_map": weight_map}
        files.write_durably(folder / "model.safetensors.index.json", files.json_bytes(index))
        shape = copy.deepcopy(model.config)
        shape.dtype, shape.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
        shape.save_pretrained(folder)
        files.write_durably(folder / "generation_config.json", model.generation_config.to_json_string().encode())


def _layer_of(name: str) -> str:
    """One stored tensor may be made from several of a layer's, so those must be converted together."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name
