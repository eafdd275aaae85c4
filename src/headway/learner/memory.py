"""Estimate what a run holds on each device, and choose limits that fit.

Learning and sampling take turns. Each adds its own memory to what is always resident, and frees it for the other.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import replace

import torch

from headway.config.config import Config
from headway.inference.builtin.engine import PAGE_SIZE
from headway.learner.model_size import ModelSize
from headway.models.head import CHUNK_LOGITS
from headway.protocol import LONG_PROMPT, USABLE, DevicePlan, Limits, MemoryPlan

Parts = dict[str, int]  # bytes, by a name for the user

_ENOUGH_TOKENS = {"cpu": 1024, "cuda": 16_384}  # larger micro-batches are no faster
_MOST_ROWS = {"cpu": 64, "cuda": 512}
_BYTES_PER_LOGIT = 16  # in learning: the logits, their softmax and log-softmax, and the gradient
_SLEEPING_VLLM = 2 << 30  # its CUDA context, graphs and communicators, which sleep does not free


class Planner:
    def __init__(
        self,
        config: Config,
        models: Mapping[str, tuple[ModelSize, str]],
        capacity: Mapping[str, int],
        *,
        prompt_tokens: int,
        shards: int,
        reward_models: Mapping[str, int],
        trains: bool,
    ) -> None:
        """models: the size and device of the `policy`, and of any separate `critic`. Other bytes are by device."""
        self._config, self._models, self._shards, self._prompt = config, models, shards, prompt_tokens
        self._usable = {device: int(size * USABLE) for device, size in capacity.items()}
        self._policy, self._home = models["policy"]
        self._kind = torch.device(self._home).type
        self._sequence = prompt_tokens + config.reply_tokens
        self._group = prompt_tokens + config.group_size * config.reply_tokens
        self._on_device = 0 if shards > 1 and config.cluster.offload else 1 / shards  # the share of a model's state
        self._resident = {device: self._resident_on(device, reward_models, trains) for _, device in models.values()}

    def plan(self, *, may_merge: bool = True) -> MemoryPlan:
        limits = self._with_sampling(self._for_learning(), may_merge)
        devices = []
        for device, resident in self._resident.items():
            tokens = min(limits.micro_batch_tokens + limits.kept_tokens, self._config.prompts_per_step * self._group)
            tokens = max(self._sequence, tokens)
            phases = {"learning": self._learning(device, tokens, limits.activation_checkpointing, limits.reduce_once)}
            if device == self._home and self._config.sampler.name == "builtin":
                phases["sampling"] = self._sampling(limits, min(limits.cache_tokens, self._fullest_cache(limits)))
            devices.append(DevicePlan(device=device, capacity=self._usable[device], resident=resident, phases=phases))
        checkpoint_bytes = sum(3 * size.trained for size, _ in self._models.values())
        return MemoryPlan(devices=devices, limits=limits, checkpoint_bytes=checkpoint_bytes)

    def tokens_that_fit(self, *, checkpointing: bool, reduce_once: bool = False) -> int:
        """Return the largest micro-batch that every device has room for."""

        def too_many(tokens: int) -> bool:
            needs = {x: sum(self._learning(x, tokens, checkpointing, reduce_once).values()) for x in self._resident}
            return any(need > self._free(device) for device, need in needs.items())

        return int(0.9 * max(0, bisect.bisect_left(range(1 << 30), True, key=too_many) - 1))

    def _free(self, device: str) -> int:
        return self._usable[device] - sum(self._resident[device].values())

    def _on(self, device: str) -> dict[str, ModelSize]:
        return {name: size for name, (size, home) in self._models.items() if home == device}

    def _resident_on(self, device: str, reward_models: Mapping[str, int], trains: bool) -> Parts:
        config, parts = self._config, {"reward models": reward_models.get(device, 0)}
        for name, size in self._on(device).items():
            parts[f"{name} weights"] = int((size.frozen + size.trained) * self._on_device)
            parts[f"{name} AdamW"] = int(2 * size.trained * self._on_device) * trains
        if trains and device == self._home and config.kl.coef and not config.lora.rank:
            policy = self._policy  # only its matrices are kept in the compute precision
            parts["reference"] = int((policy.trained - policy.trained_matrices) * self._on_device)
        if device == self._home and self._kind == "cuda" and config.sampler.shares_gpus:
            parts["sleeping vLLM"] = _SLEEPING_VLLM
        return {name: size for name, size in parts.items() if size}

    def _for_learning(self) -> Limits:
        config, given, enough = self._config, self._config.memory, _ENOUGH_TOKENS[self._kind]
        least = min(self._group, 2 * self._sequence)
        checkpointing = given.activation_checkpointing
        if checkpointing is None:
            checkpointing = self.tokens_that_fit(checkpointing=False) < least
        reduce_once = given.reduce_once
        if reduce_once is None:
            reduce_once = self.tokens_that_fit(checkpointing=checkpointing, reduce_once=True) >= max(least, enough // 4)
        reduce_once = reduce_once and self._shards > 1
        # A long prompt should be computed once, so go past `enough` if that keeps a group together.
        wanted = max(enough, self._group if self._prompt > enough / 8 else 0)
        fitting = self.tokens_that_fit(checkpointing=checkpointing, reduce_once=reduce_once)
        tokens = given.micro_batch_tokens or max(64, min(wanted, fitting))
        # Where a group has a micro-batch to itself, a CPU's spare memory keeps prompts' activations from sampling to
        # learning. A GPU's is better spent on the KV cache.
        alone = self._kind == "cpu" and self._prompt >= LONG_PROMPT and 2 * self._group > tokens
        keeps = alone and config.sampler.name == "builtin" and not (config.multi_turn or checkpointing)
        return Limits(
            micro_batch_tokens=tokens,
            activation_checkpointing=checkpointing,
            reduce_once=reduce_once,
            sequence_parallel=given.sequence_parallel,
            kept_tokens=max(0, min(2 * tokens, (fitting - tokens) // 4)) if keeps else 0,
            sampling_rows=1,
            cache_tokens=self._sequence,
            merge=False,
        )

    def _learning(self, device: str, tokens: int, checkpointing: bool, reduce_once: bool) -> Parts:
        """The policy and a separate critic take turns, so of their activations only the larger count."""
        sizes, sharded = self._on(device).values(), self._shards > 1
        trained = sum(size.trained for size in sizes)
        config, policy = self._config, self._policy
        completions = config.group_size * tokens / self._group  # in the micro-batch
        parts = {
            "gradients": int(trained * self._on_device) + trained * reduce_once,
            "activations": tokens * max(size.kept_per_token(checkpointing) for size in sizes),
        }
        # The output layer is done with before the backward pass reaches the layers.
        backward = tokens * max(size.working_per_token + size.layer_per_token * checkpointing for size in sizes)
        if self._kind == "cuda":  # each reply attends to a copy of its prompt's keys, in one layer at a time
            short_group = self._prompt + config.group_size * config.reply_tokens / 8  # short replies make more copies
            copies = int(config.group_size * tokens / short_group * self._prompt)
            backward += copies * max(size.attention_per_key for size in sizes)
        logits = min(CHUNK_LOGITS[self._kind], int(completions * config.reply_tokens) * policy.vocabulary)
        head = (_BYTES_PER_LOGIT * logits + policy.trained_head) * (device == self._home)
        parts["logits" if head > backward else "backward pass"] = max(head, backward)
        if sharded:
            parts["gathered layers"] = sum(size.in_flight * (1 if size.frozen else 4) for size in sizes)
        elif not config.lora.rank:
            layers = [size.trained_layers if checkpointing else 1 for size in sizes]
            parts["autocast's copy"] = max(size.trained_matrices // n for size, n in zip(sizes, layers, strict=True))
        return {name: size for name, size in parts.items() if size}

    def _with_sampling(self, limits: Limits, may_merge: bool) -> Limits:
        """Give the KV cache all that is left. A second copy of the weights is made only where it costs few rows."""
        config, given, policy = self._config, self._config.memory, self._policy
        room = self._free(self._home) - sum(self._sampling(limits, 0).values())
        rows = given.sampling_rows or max(1, min(_MOST_ROWS[self._kind], room // 8 // self._drawing_per_row()))
        limits = replace(limits, sampling_rows=rows)
        room = self._free(self._home) - sum(self._sampling(limits, 0).values())

        merge = given.merge
        if merge is None:
            usual_cache = policy.cache_per_token * self._fullest_cache(limits) // 2
            cheap = policy.merged < room / 8 or policy.merged + usual_cache < room
            rounded_anyway = not config.lora.rank and self._shards == 1  # by autocast, for every token
            merge = not config.quantize and policy.merged < room / 2 and (cheap or rounded_anyway)
        merge = merge and may_merge
        fitting = (room - policy.merged * merge) // max(1, policy.cache_per_token)
        most = 2 * rows * (self._sequence + 2 * PAGE_SIZE[self._kind])  # as many again may be between turns
        return replace(limits, merge=merge, cache_tokens=given.cache_tokens or max(self._sequence, min(fitting, most)))

    def _sampling(self, limits: Limits, cache_tokens: int) -> Parts:
        config, policy = self._config, self._policy
        prompts = limits.micro_batch_tokens if config.multi_turn else config.prompts_per_step * self._prompt
        preempts = cache_tokens < self._fullest_cache(limits)  # and then whole replies are prefilled
        prefill_tokens = limits.micro_batch_tokens if preempts else min(prompts, limits.micro_batch_tokens)
        prefill = max(self._sequence if preempts else self._prompt, prefill_tokens) * policy.working_per_token
        drawing = self._rows(limits) * self._drawing_per_row()
        parts = {
            "gathered weights": policy.whole * (self._shards > 1),
            "merged weights": policy.merged * limits.merge,
            "KV cache": cache_tokens * policy.cache_per_token,
            "prefill and drawing": max(prefill, drawing),
            "CUDA graphs": drawing * (self._kind == "cuda"),
        }
        return {name: size for name, size in parts.items() if size}

    def _rows(self, limits: Limits) -> int:
        return min(limits.sampling_rows, self._config.prompts_per_step * self._config.group_size)

    def _fullest_cache(self, limits: Limits) -> int:
        """Return the tokens that a step would cache if every reply ran to its limit."""
        config, page = self._config, PAGE_SIZE[self._kind]
        if config.multi_turn:  # the whole cache is set up, since nobody knows what turns will come
            return 2 * limits.sampling_rows * (self._sequence + 2 * page)
        return config.prompts_per_step * (self._prompt + page // 2) + self._rows(limits) * (config.reply_tokens + page)

    def _drawing_per_row(self) -> int:
        """Return the bytes that it takes to draw a row's token: a few float32 copies of its logits."""
        sampling = self._config.sampling
        copies = 3 + 5 * (sampling.top_p < 1 and not sampling.top_k) + 3 * (sampling.repetition_penalty != 1)
        return 4 * copies * self._policy.vocabulary
