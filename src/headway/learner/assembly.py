"""Which models a learner has, where they live, and whether they fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from headway import protocol
from headway.distributed.process_group import ProcessGroup
from headway.learner.memory import Planner
from headway.learner.model_size import ModelSize
from headway.model_ref import ModelRef
from headway.models import devices, loading
from headway.models.policy import PolicyModel
from headway.models.processor import reads_pictures

Homes = Mapping[str, torch.device]  # of the "policy", and of any "critic" that is a model of its own

_OWN_PROCESS = 3 << 29  # on a GPU: its process's CUDA context, and a batch's activations


def homes_of(load: protocol.Load, ranks: ProcessGroup) -> Homes:
    """Return the device of the policy, and of a separate critic if this load needs one."""
    config = load.config
    wanted = load.device or config.device
    if config.device == "auto" and not torch.cuda.is_available():
        wanted = "cpu"
    homes = {"policy": ranks.device or devices.choose_device(wanted)}
    if load.trains and load.sources.critic and config.critic:
        homes["critic"] = devices.choose_device(config.critic.device or str(homes["policy"]), "critic.device")
    return homes


def load_models(load: protocol.Load, homes: Homes, dtype: torch.dtype | None) -> dict[str, PolicyModel]:
    config = load.config
    sources = load.sources
    torch.manual_seed(config.seed)
    models = {"policy": loading.load(sources.policy, config, homes["policy"], dtype)}
    if sources.critic and "critic" in homes:
        models["critic"] = loading.load(sources.critic, config, homes["critic"], dtype, trunk=True)
    return models


def planner_for(
    load: protocol.Load,
    models: Mapping[str, PolicyModel],
    homes: Homes,
    ranks: ProcessGroup,
    *,
    shards: int,
    gpu_bytes: int | None = None,
) -> Planner:
    """Return a memory planner for these models. `card_bytes` plans for GPUs of that size instead of the real ones."""
    sizes = {name: (ModelSize.of(model, load.config), str(homes[name])) for name, model in models.items()}
    capacity = {str(device): gpu_bytes or _own_capacity(device, ranks) for device in homes.values()}
    beside = {device: Counter[str]() for device in capacity}

    def count(part: str, model_ref: ModelRef, name: str) -> None:
        device = {"auto": str(homes["policy"]), "cuda": "cuda:0"}.get(name, name)
        if device in beside:
            beside[device][part] += _frozen_bytes(model_ref, device, load.config.trust_remote_code, part)

    for model_ref, name in load.reward_models:
        count("reward models", model_ref, name)
    if load.sources.teacher and load.config.teacher:
        count("teacher", load.sources.teacher.root, load.config.teacher.device or "auto")
    return Planner(
        load.config,
        sizes,
        capacity,
        prompt_tokens=load.prompt_tokens,
        shards=shards,
        beside=beside,
        trains=load.trains,
    )


def plan_from_shapes(request: protocol.PlanMemory, ranks: ProcessGroup) -> protocol.MemoryPlan:
    """Plan memory with the models on the meta device, so that no weights are read."""
    load = request.load
    config = load.config
    homes: Homes
    if request.gpu_bytes:
        named = {"policy": config.device}
        if config.critic and load.sources.critic:
            named["critic"] = config.critic.device or config.device
        homes = {name: torch.device(device if ":" in device else "cuda:0") for name, device in named.items()}
        dtype = torch.bfloat16 if config.dtype == "auto" else devices.choose_dtype(config.dtype, homes["policy"])
    else:
        homes = homes_of(load, ranks)
        dtype = devices.choose_dtype(config.dtype, homes["policy"])
    models = load_models(load, dict.fromkeys(homes, torch.device("meta")), dtype)
    return planner_for(load, models, homes, ranks, shards=request.shards, gpu_bytes=request.gpu_bytes).plan()


def _own_capacity(device: torch.device, ranks: ProcessGroup) -> int:
    """Return this learner's bytes of a device. The learners on one machine share its CPU memory."""
    sharers = ranks.neighbours if device.type == "cpu" else 1
    return devices.capacity(device) // sharers


def _frozen_bytes(model_ref: ModelRef, device: str, trust_remote_code: bool, part: str) -> int:
    """Return what a reward model or a teacher takes, in a process of its own."""
    model_config = model_ref.load(AutoConfig, trust_remote_code=trust_remote_code)
    kind: Any = AutoModelForSequenceClassification
    if part == "teacher":
        kind = AutoModelForImageTextToText if reads_pictures(model_config) else AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(model_config, trust_remote_code=trust_remote_code)
    count: int = model.num_parameters()
    return 4 * count if device == "cpu" else 2 * count + _OWN_PROCESS
