"""Estimate what training holds in memory, from a model's shape, and choose limits that fit."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch

from headway.core.config import Config
from headway.core.protocol import LONG_PROMPT, DevicePlan, Limits, MemoryPlan
from headway.models.head import CHUNK_LOGITS
from headway.models.policy import PolicyModel, blocks_of

_USABLE = 0.9  # the rest is for the allocator's gaps and the runtime itself
_ENOUGH_TOKENS = {"cpu": 1024, "cuda": 16_384}  # larger micro-batches are no faster
_MOST_ROWS = {"cpu": 64, "cuda": 512}


@dataclass(frozen=True, slots=True)
class Shape:
    """One model's needs, in bytes."""

    frozen: int
    trained: int  # float32
    linear: int  # all linear layers in the compute precision: a merged copy
    cache_per_token: int
    layer_per_token: int  # activations that one layer keeps for the backward pass
    boundary_per_token: int  # what it keeps under activation checkpointing
    trained_layers: int

    @classmethod
    def of(cls, network: PolicyModel, config: Config) -> Shape:
        shape, blocks, size = network.config, blocks_of(network.model), network.dtype.itemsize
        inside = {id(parameter) for parameter in blocks.parameters()}
        frozen, matrices = 0.0, 0
        for p in network.model.parameters():
            if not p.requires_grad:
                to_quantize = config.quantize and p.is_meta and p.ndim == 2 and id(p) in inside
                frozen += p.numel() * (0.5625 if to_quantize else p.element_size())  # 4 bits, and a scale a block
            matrices += p.numel() * (p.ndim == 2 and id(p) in inside)
        width = getattr(shape, "hidden_size", 1024)
        heads = getattr(shape, "num_attention_heads", None) or 1
        keys = (getattr(shape, "num_key_value_heads", None) or heads) * (
            getattr(shape, "head_dim", None) or width // heads
        )
        inner = getattr(shape, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * width
        return cls(
            frozen=int(frozen),
            trained=4 * sum(parameter.numel() for parameter in network.trained.values()),
            linear=size * (matrices + width * shape.vocab_size),
            cache_per_token=2 * len(blocks) * keys * size,
            layer_per_token=(10 * width + 4 * inner) * size + 12 * width,  # the norms work in float32
            boundary_per_token=4 * width,
            trained_layers=config.train_layers or len(blocks),
        )

    def activations(self, checkpointing: bool) -> int:
        """Return the bytes a token."""
        kept = self.boundary_per_token if checkpointing else self.layer_per_token
        return self.trained_layers * kept + 2 * self.layer_per_token


class Planner:
    def __init__(
        self,
        config: Config,
        models: dict[str, tuple[Shape, str]],
        capacity: dict[str, int],
        itemsize: int,
        shards: int = 1,
    ) -> None:
        """models: the shape and device of the `policy`, and of any separate `critic`. capacity: bytes by device."""
        self._config, self._models, self._capacity = config, models, capacity
        self._policy, self._home = models["policy"]
        self._kind = torch.device(self._home).type
        self._held: dict[str, Counter[str]] = {device: Counter() for _, device in models.values()}
        for name, (shape, device) in models.items():
            held = self._held[device]
            on_device = 0 if shards > 1 and config.cluster.offload else 1 / shards
            held[f"{name} weights"] = int((shape.frozen + shape.trained) * on_device)
            held[f"{name} gradients and AdamW"] = int(3 * shape.trained * on_device)
        if shards > 1 and config.sampler.name == "builtin":
            self._held[self._home]["whole weights for sampling"] = self._policy.frozen + self._policy.trained
        if config.kl.coef and not config.lora.rank:
            self._held[self._home]["reference"] = self._policy.trained * itemsize // 4 // shards
        self._logits = 4 * 4 * CHUNK_LOGITS[self._kind]

    def plan(self, prompt_tokens: int) -> MemoryPlan:
        config, given, policy = self._config, self._config.memory, self._policy
        new_tokens, enough = config.reply_tokens, _ENOUGH_TOKENS[self._kind]
        sequence, group = prompt_tokens + new_tokens, prompt_tokens + config.group_size * new_tokens
        checkpointing = given.activation_checkpointing
        if checkpointing is None:
            checkpointing = self.tokens_that_fit(False) < min(group, 2 * sequence)
        # A long prompt should be computed once, so go past `enough` if that keeps a group together.
        wanted = max(enough, group if prompt_tokens > enough / 8 else 0)
        tokens = given.micro_batch_tokens or max(64, min(wanted, self.tokens_that_fit(checkpointing)))

        free = self._free(self._home) + policy.trained  # no gradients exist while sampling
        merge = given.merge if given.merge is not None else not config.quantize and policy.linear < free / 2
        row = policy.cache_per_token * (new_tokens + 2 * prompt_tokens // config.group_size) + 1
        row *= 2 if config.multi_turn else 1  # episodes between turns are parked
        room = (free - merge * policy.linear - 2 * sequence * policy.layer_per_token) * 0.8
        rows = given.sampling_rows or max(1, min(_MOST_ROWS[self._kind], int(room // row)))
        # Where a group has a micro-batch to itself, spare memory keeps prompts' activations from sampling to learning.
        alone = prompt_tokens >= LONG_PROMPT and 2 * group > tokens
        usable = alone and config.sampler.name == "builtin" and not (config.multi_turn or checkpointing)
        kept = max(0, min(2 * tokens, (self.tokens_that_fit(False) - tokens) // 4)) * usable
        limits = Limits(
            micro_batch_tokens=tokens,
            sampling_rows=rows,
            activation_checkpointing=checkpointing,
            merge=merge,
            sequence_parallel=given.sequence_parallel,
            kept_tokens=kept,
        )

        devices, batch = [], max(sequence, min(tokens + kept, config.prompts_per_step * group))
        for device, held in self._held.items():
            phases = [{"activations": batch * self._activations(device, checkpointing), "logits": self._logits}]
            if device == self._home and config.sampler.name == "builtin":
                cache = row * min(rows, config.prompts_per_step * config.group_size)
                phases.append({"sampler's cache and copy": max(0, cache + merge * policy.linear - policy.trained)})
            parts = dict(held) | max(phases, key=lambda phase: sum(phase.values()))
            devices.append(DevicePlan(device=device, capacity=int(self._capacity[device] * _USABLE), parts=parts))
        return MemoryPlan(
            devices=devices, limits=limits, checkpoint_bytes=sum(3 * s.trained for s, _ in self._models.values())
        )

    def tokens_that_fit(self, checkpointing: bool) -> int:
        return max(0, min(int(self._free(d) * 0.9) // self._activations(d, checkpointing) for d in self._held))

    def _activations(self, device: str, checkpointing: bool) -> int:
        """The policy and a separate critic take turns, so the larger counts."""
        return max(shape.activations(checkpointing) for shape, home in self._models.values() if home == device)

    def _free(self, device: str) -> int:
        return int(self._capacity[device] * _USABLE) - self._held[device].total() - self._logits
