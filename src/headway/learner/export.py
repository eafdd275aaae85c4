"""Write the policy as PEFT, transformers and vLLM load it: for `final/`, for `export`, and for a vLLM server."""

from __future__ import annotations

import copy
import functools
import re
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers.core_model_loading import revert_weight_conversion

from headway.distributed.fsdp import local
from headway.distributed.process_group import ProcessGroup
from headway.learner import tensors
from headway.learner.tensors import LocalTensor
from headway.models import saved_adapter
from headway.models.policy import PolicyModel
from headway.protocol import Export
from headway.store import files


def write_result(policy: PolicyModel, request: Export, ranks: ProcessGroup) -> None:
    """Write the adapter or the whole model. The policy may be unfit for training afterwards."""
    dtype = getattr(torch, request.dtype)
    whole = request.merge or not policy.adapter
    if whole and ranks.size == 1:
        _save_pretrained(policy, request.folder, dtype)
    else:
        write_weights(policy, request.folder, ranks, dtype)


def write_weights(policy: PolicyModel, folder: Path, ranks: ProcessGroup, dtype: torch.dtype) -> None:
    """Write the adapter, in float32, or else the whole model, from any number of learners and without changing it."""
    folder.parent.mkdir(exist_ok=True)  # but never the run folder, which may have been moved
    folder.mkdir(exist_ok=True)
    if policy.adapter:
        _write_adapter(policy, folder, ranks)
    else:
        _write_in_pieces(policy, folder, ranks, dtype)


def _write_adapter(policy: PolicyModel, folder: Path, ranks: ProcessGroup) -> None:
    assert policy.adapter
    named = {key: _local_part(tensor) for key, tensor in saved_adapter.tensors_of(policy.adapter).items()}
    tensors.save(named, folder, {"adapter_model.safetensors": list(named)}, ranks, convert=_unshared)
    if ranks.rank == 0:
        saved_adapter.config_of(policy.adapter).save_pretrained(folder)


def _unshared(named: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy the tensors. PEFT stores tied embeddings under both their names, and safetensors refuses shared memory."""
    return {name: tensor.clone() for name, tensor in named.items()}


def _save_pretrained(policy: PolicyModel, folder: Path, dtype: torch.dtype) -> None:
    """Let transformers write a model that one learner holds whole. It also copies any code of the model's own."""
    model = _merged(policy.adapter) if policy.adapter else policy.model
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor.data = tensor.data.to("cpu", _stored_dtype(model, name, tensor, dtype))
    head = model.get_output_embeddings()
    if policy.adapter and head is not None and head.weight is not model.get_input_embeddings().weight:
        for part in (model.config, model.config.get_text_config()):  # the adapter has untied them
            part.tie_word_embeddings = False
    _record_dtype(model.config, dtype)
    if not model.generation_config.do_sample:  # transformers loads this mix but refuses to save it
        model.generation_config.update(temperature=None, top_p=None, top_k=None)
    model.save_pretrained(folder, max_shard_size="5GB")


def _merged(adapter: Any) -> Any:
    """Return the model with its adapter merged in. LoRA on one of two tied matrices must not change the other."""
    model = adapter.get_base_model()
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    for layer in layers:
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            base.weight = torch.nn.Parameter(base.weight.detach().clone(), requires_grad=False)
    return adapter.merge_and_unload()


def _write_in_pieces(policy: PolicyModel, folder: Path, ranks: ProcessGroup, dtype: torch.dtype) -> None:
    """Gather and write one file at a time, so that no process has to hold the whole model."""
    model = policy.model
    stored = model.state_dict().keys()
    everything = [*model.named_parameters(), *model.named_buffers()]
    named = {name: _local_part(tensor) for name, tensor in everything if name in stored}
    layout = tensors.layout(named, "model", together=_layer_of)
    # transformers renames and fuses weights as it loads them, and vLLM reads only the checkpoint's own names.
    as_stored = functools.partial(revert_weight_conversion, model)
    dtypes = {name: _stored_dtype(model, name, part.tensor, dtype) for name, part in named.items()}
    tensors.save(named, folder, layout, ranks, dtypes, convert=as_stored)
    if ranks.rank == 0:
        weight_map: dict[str, str] = {}
        for file, names in layout.items():
            shapes = {name: torch.empty(named[name].shape, device="meta") for name in names}
            weight_map |= dict.fromkeys(as_stored(shapes), file)
        index = {"metadata": {}, "weight_map": weight_map}
        files.write_durably(folder / "model.safetensors.index.json", files.json_bytes(index))
        model_config = copy.deepcopy(model.config)
        _record_dtype(model_config, dtype)
        model_config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model_config.save_pretrained(folder)
        files.write_durably(folder / "generation_config.json", model.generation_config.to_json_string().encode())


def _stored_dtype(model: Any, name: str, tensor: torch.Tensor, wanted: torch.dtype) -> torch.dtype:
    """Return the precision in which to write a tensor. Some stay in float32, such as the bias that picks experts."""
    if not tensor.is_floating_point():
        return tensor.dtype
    in_float32 = any(re.search(pattern, name) for pattern in model._keep_in_fp32_modules_strict or ())
    return torch.float32 if in_float32 else wanted


def _record_dtype(model_config: Any, dtype: torch.dtype) -> None:
    """Set the dtype in a config and in those of the model's parts, each of which transformers loads in its own."""
    model_config.dtype = dtype
    for name in model_config.sub_configs:
        if part := getattr(model_config, name, None):
            _record_dtype(part, dtype)


def _layer_of(name: str) -> str:
    """Return the prefix that names a tensor's layer, or the whole name if it is in no layer.

    One stored tensor may be made from several of a layer's, so those must be converted together.
    """
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name


def _local_part(tensor: torch.Tensor) -> LocalTensor:
    is_sharded = hasattr(tensor, "to_local")
    return LocalTensor(local(tensor), len(tensor) if is_sharded else None)
