"""Which networks a learner has, where they live, and whether they fit."""

from __future__ import annotations

import torch

from headway.core import protocol
from headway.core.config import Config
from headway.core.progress import Pace, phase
from headway.core.sources import Sources
from headway.distributed.process_group import ProcessGroup
from headway.learner import fastpath
from headway.learner.memory import Planner, Shape
from headway.models import devices, loading
from headway.models.policy import PolicyModel


def check_fast_path(networks: dict[str, PolicyModel], config: Config, *, merge: bool, to_shard: bool) -> list[str]:
    notices = []
    with phase("checking the fast path", Pace.OPAQUE):
        for name, network in networks.items():
            decodes = name == "policy" and config.sampler.name == "builtin" and not to_shard
            found = fastpath.enable(
                network, wanted=config.fast_path, decodes=decodes, merge=merge and name == "policy", centre=not to_shard
            )
            notices += [notice if name == "policy" else f"The critic: {notice}" for notice in found]
    return notices


def homes_of(config: Config, sources: Sources, ranks: ProcessGroup) -> dict[str, torch.device]:
    homes = {"policy": ranks.device or devices.choose_device(config.device)}
    if sources.critic and config.critic:
        homes["critic"] = devices.choose_device(config.critic.device or str(homes["policy"]), "critic.device")
    return homes


def load_networks(
    config: Config, sources: Sources, homes: dict[str, torch.device], dtype: torch.dtype | None
) -> dict[str, PolicyModel]:
    torch.manual_seed(config.seed)
    networks = {"policy": loading.load(sources.policy, config, homes["policy"], dtype)}
    if sources.critic and "critic" in homes:
        networks["critic"] = loading.load(sources.critic, config, homes["critic"], dtype, trunk=True)
    return networks


def planner_for(
    config: Config,
    networks: dict[str, PolicyModel],
    homes: dict[str, torch.device],
    card: int | None,
    ranks: ProcessGroup,
    shards: int,
) -> Planner:
    models = {name: (Shape.of(network, config), str(homes[name])) for name, network in networks.items()}
    capacity = {
        str(device): card or devices.capacity(device) // (ranks.neighbours if device.type == "cpu" else 1)
        for device in homes.values()
    }
    return Planner(config, models, capacity, networks["policy"].dtype.itemsize, shards)


def plan_from_shapes(request: protocol.PlanMemory, ranks: ProcessGroup) -> protocol.MemoryPlan:
    config, sources = request.config, request.sources
    if request.card_bytes:
        named = {"policy": config.device} | (
            {"critic": config.critic.device or config.device} if config.critic and sources.critic else {}
        )
        homes = {name: torch.device(device if ":" in device else "cuda:0") for name, device in named.items()}
        dtype = torch.bfloat16 if config.dtype == "auto" else devices.choose_dtype(config.dtype, homes["policy"])
    else:
        homes = homes_of(config, sources, ranks)
        dtype = devices.choose_dtype(config.dtype, homes["policy"])
    networks = load_networks(config, sources, dict.fromkeys(homes, torch.device("meta")), dtype)
    return planner_for(config, networks, homes, request.card_bytes, ranks, request.shards).plan(request.prompt_tokens)
