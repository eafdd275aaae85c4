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
# Activations are twice as large in float32. On a CPU, a few percent of speed saves much of a run's memory.
_ENOUGH_FLOAT32_CPU_TOKENS = 640
_MOST_ROWS = {"cpu": 64, "cuda": 512}
_BYTES_PER_LOGIT = 16  # in learning: the logits, their softmax and log-softmax, and the gradient
_SLEEPING_VLLM = 2 << 30  # its CUDA context, graphs and communicators, which sleep does not free


class Planner:
    """Estimates one learner's memory on each of its devices, and chooses the largest batch limits that fit."""

    def __init__(
        self,
        config: Config,
        models: Mapping[str, tuple[ModelSize, str]],
        capacity: Mapping[str, int],
        *,
        prompt_tokens: int,
        shards: int,
        beside: Mapping[str, Parts],
        trains: bool,
    ) -> None:
        """models: the size and device of the `policy` and any `critic`. beside: other processes' bytes, by device."""
        self._config = config
        self._models = models
        self._shards = shards
        self._prompt_tokens = prompt_tokens
        self._usable = {device: int(size * USABLE) for device, size in capacity.items()}
        self._policy, self._policy_device = models["policy"]
        self._device_type = torch.device(self._policy_device).type
        self._sequence_tokens = prompt_tokens + config.reply_tokens
        self._group_tokens = prompt_tokens + config.group_size * config.reply_tokens
        offloaded = shards > 1 and config.cluster.offload
        self._share_on_device = 0 if offloaded else 1 / shards  # of a model's weights, gradients and optimizer state
        self._resident = {
            device: self._resident_on(device, beside.get(device, {}), trains) for _, device in models.values()
        }

    def plan(self, *, may_merge: bool = True) -> MemoryPlan:
        """Choose the limits, and return them with what each device then holds."""
        limits = self._with_sampling_limits(self._learning_limits(), may_merge)
        step_tokens = self._config.prompts_per_step * self._group_tokens
        tokens = min(limits.micro_batch_tokens + limits.kept_tokens, step_tokens)
        tokens = max(self._sequence_tokens, tokens)
        devices = []
        for device, resident in self._resident.items():
            phases = {
                "learning": self._learning_parts(device, tokens, limits.activation_checkpointing, limits.reduce_once)
            }
            if device == self._policy_device and self._config.sampler.name == "builtin":
                phases["sampling"] = self._sampling_parts(limits, min(limits.cache_tokens, self._fullest_cache(limits)))
            devices.append(DevicePlan(device=device, capacity=self._usable[device], resident=resident, phases=phases))
        checkpoint_bytes = sum(3 * size.trained for size, _ in self._models.values())
        return MemoryPlan(devices=devices, limits=limits, checkpoint_bytes=checkpoint_bytes)

    def tokens_that_fit(self, *, checkpointing: bool, reduce_once: bool = False) -> int:
        """Return the largest micro-batch that every device has room for."""

        def too_many(tokens: int) -> bool:
            for device in self._resident:
                needed = sum(self._learning_parts(device, tokens, checkpointing, reduce_once).values())
                if needed > self._free(device):
                    return True
            return False

        first_too_many = bisect.bisect_left(range(1 << 30), True, key=too_many)
        return int(0.9 * max(0, first_too_many - 1))

    def _free(self, device: str) -> int:
        return self._usable[device] - sum(self._resident[device].values())

    def _models_on(self, device: str) -> dict[str, ModelSize]:
        return {name: size for name, (size, home) in self._models.items() if home == device}

    def _resident_on(self, device: str, beside: Parts, trains: bool) -> Parts:
        """Return what the device holds all the time, whether it is learning or sampling."""
        config = self._config
        parts = dict(beside)
        for name, size in self._models_on(device).items():
            parts[f"{name} weights"] = int((size.frozen + size.trained) * self._share_on_device)
            if trains:
                parts[f"{name} AdamW"] = int(2 * size.trained * self._share_on_device)
        if trains and device == self._policy_device and config.kl.coef and not config.lora.rank:
            policy = self._policy  # only its matrices are kept in the compute precision
            parts["reference"] = int((policy.trained - policy.trained_matrices) * self._share_on_device)
        if device == self._policy_device and self._device_type == "cuda" and config.sampler.shares_gpus:
            parts["sleeping vLLM"] = _SLEEPING_VLLM
        return {name: size for name, size in parts.items() if size}

    def _learning_limits(self) -> Limits:
        """Choose the limits for learning, unless the user has set them. Those for sampling are placeholders."""
        given = self._config.memory
        enough = _ENOUGH_TOKENS[self._device_type]
        least = min(self._group_tokens, 2 * self._sequence_tokens)

        checkpointing = given.activation_checkpointing
        if checkpointing is None:
            checkpointing = self.tokens_that_fit(checkpointing=False) < least

        reduce_once = given.reduce_once
        if reduce_once is None:
            reduce_once = self.tokens_that_fit(checkpointing=checkpointing, reduce_once=True) >= max(least, enough // 4)
        reduce_once = reduce_once and self._shards > 1

        in_float32_on_cpu = self._device_type == "cpu" and self._policy.itemsize == 4
        wanted = _ENOUGH_FLOAT32_CPU_TOKENS if in_float32_on_cpu else enough
        if self._prompt_tokens > enough / 8:  # a long prompt should be computed once, so keep its group together
            wanted = max(wanted, self._group_tokens)
        fitting = self.tokens_that_fit(checkpointing=checkpointing, reduce_once=reduce_once)
        tokens = given.micro_batch_tokens or max(64, min(wanted, fitting))
        return Limits(
            micro_batch_tokens=tokens,
            activation_checkpointing=checkpointing,
            reduce_once=reduce_once,
            sequence_parallel=given.sequence_parallel,
            kept_tokens=self._kept_tokens(tokens, fitting, checkpointing),
            sampling_rows=1,
            cache_tokens=self._sequence_tokens,
            merge=False,
        )

    def _kept_tokens(self, micro_batch_tokens: int, fitting: int, checkpointing: bool) -> int:
        """Return how many prompt tokens may keep their activations from sampling to learning.

        That is a use for a CPU's spare memory, where a group has a micro-batch to itself. A GPU's is better spent on
        the KV cache.
        """
        config = self._config
        samples_here = config.sampler.name == "builtin" and not config.algorithm.supervised
        if self._device_type != "cpu" or not samples_here or config.multi_turn or checkpointing:
            return 0
        group_is_alone = 2 * self._group_tokens > micro_batch_tokens
        if self._prompt_tokens < LONG_PROMPT or not group_is_alone:
            return 0
        spare = fitting - micro_batch_tokens
        return max(0, min(2 * micro_batch_tokens, spare // 4))

    def _learning_parts(self, device: str, tokens: int, checkpointing: bool, reduce_once: bool) -> Parts:
        """Return what learning from a micro-batch of this many tokens adds to the device.

        The policy and a separate critic take turns, so of their activations only the larger count.
        """
        config = self._config
        sizes = list(self._models_on(device).values())
        trained = sum(size.trained for size in sizes)
        gradients = int(trained * self._share_on_device)
        if reduce_once:  # whole gradients are kept beside the shards
            gradients += trained
        parts = {
            "gradients": gradients,
            "activations": tokens * max(size.kept_per_token(checkpointing) for size in sizes),
        }
        # The output layer is done with before the backward pass reaches the layers, so only the larger counts.
        backward = self._backward_bytes(sizes, tokens, checkpointing)
        head = self._output_layer_bytes(tokens) if device == self._policy_device else 0
        if head > backward:
            parts["logits"] = head
        else:
            parts["backward pass"] = backward
        layers = [size.trained_layers if checkpointing else 1 for size in sizes]  # between which a copy is divided
        parts["adapted experts"] = max(size.adapted_experts // n for size, n in zip(sizes, layers, strict=True))
        if self._shards > 1:
            parts["gathered layers"] = sum(size.in_flight * (1 if size.frozen else 4) for size in sizes)
        elif not config.lora.rank:
            parts["autocast's copy"] = max(size.trained_matrices // n for size, n in zip(sizes, layers, strict=True))
        return {name: size for name, size in parts.items() if size}

    def _backward_bytes(self, sizes: list[ModelSize], tokens: int, checkpointing: bool) -> int:
        """Return what the backward pass needs while it is in one layer."""
        config = self._config
        if checkpointing:  # the layer's activations are computed again
            per_token = max(size.working_per_token + size.layer_per_token for size in sizes)
        else:
            per_token = max(size.working_per_token for size in sizes)
        needed = tokens * per_token
        if self._device_type == "cuda":
            # Each completion attends to a copy of its prompt's keys, in one layer at a time.
            # Short completions make more copies, so assume an eighth of the longest.
            short_group = self._prompt_tokens + config.group_size * config.reply_tokens / 8
            completions = config.group_size * tokens / short_group
            copied_keys = int(completions * self._prompt_tokens)
            needed += copied_keys * max(size.attention_per_key for size in sizes)
        return needed

    def _output_layer_bytes(self, tokens: int) -> int:
        """Return what the policy's output layer needs for a micro-batch of this many tokens."""
        config = self._config
        completions = config.group_size * tokens / self._group_tokens
        completion_tokens = int(completions * config.reply_tokens)
        logits = min(CHUNK_LOGITS[self._device_type], completion_tokens * self._policy.vocabulary)
        return _BYTES_PER_LOGIT * logits + self._policy.trained_head

    def _with_sampling_limits(self, limits: Limits, may_merge: bool) -> Limits:
        """Fill in the limits for sampling, unless the user has set them. The KV cache gets all that is left."""
        given = self._config.memory
        fitting_rows = self._room_for_cache(limits) // (8 * self._drawing_per_row() + 4 * self._policy.state)
        rows = given.sampling_rows or max(1, min(_MOST_ROWS[self._device_type], fitting_rows))
        limits = replace(limits, sampling_rows=rows)
        room = self._room_for_cache(limits)

        merge = given.merge
        if merge is None:
            merge = self._worth_merging(limits, room)
        merge = merge and may_merge
        if merge:
            room -= self._policy.merged

        fitting = room // max(1, self._policy.cache_per_token)
        most = (
            2 * rows * (self._sequence_tokens + 2 * PAGE_SIZE[self._device_type])
        )  # as many again may be between turns
        cache_tokens = given.cache_tokens or max(self._sequence_tokens, min(fitting, most))
        return replace(limits, merge=merge, cache_tokens=cache_tokens)

    def _room_for_cache(self, limits: Limits) -> int:
        """Return the bytes that sampling leaves free when the KV cache is empty."""
        return self._free(self._policy_device) - sum(self._sampling_parts(limits, 0).values())

    def _worth_merging(self, limits: Limits, room: int) -> bool:
        """Return whether the sampler should make a second copy of the weights: only where that costs few rows."""
        config = self._config
        merged = self._policy.merged
        usual_cache = self._policy.cache_per_token * self._fullest_cache(limits) // 2
        cheap = merged < room / 8 or merged + usual_cache < room
        rounded_anyway = not config.lora.rank and self._shards == 1  # by autocast, for every token
        return not config.quantize and merged < room / 2 and (cheap or rounded_anyway)

    def _sampling_parts(self, limits: Limits, cache_tokens: int) -> Parts:
        """Return what sampling with a KV cache of this many tokens adds to the policy's device."""
        policy = self._policy
        prefill = self._prefill_tokens(limits, cache_tokens) * policy.working_per_token
        drawing = self._rows(limits) * self._drawing_per_row()
        parts = {
            "gathered weights": policy.whole if self._shards > 1 else 0,
            "merged weights": policy.merged if limits.merge else 0,
            "KV cache": cache_tokens * policy.cache_per_token,
            "recurrent states": self._state_slots(limits) * policy.state,
            "prefill and drawing": max(prefill, drawing),
            "CUDA graphs": drawing if self._device_type == "cuda" else 0,
        }
        return {name: size for name, size in parts.items() if size}

    def _prefill_tokens(self, limits: Limits, cache_tokens: int) -> int:
        """Return the most tokens that one prefill pass computes."""
        config = self._config
        if cache_tokens < self._fullest_cache(limits):  # sequences are preempted, and whole completions then prefilled
            return max(self._sequence_tokens, limits.micro_batch_tokens)
        prompts = limits.micro_batch_tokens if config.multi_turn else config.prompts_per_step * self._prompt_tokens
        return max(self._prompt_tokens, min(prompts, limits.micro_batch_tokens))

    def _rows(self, limits: Limits) -> int:
        return min(limits.sampling_rows, self._config.prompts_per_step * self._config.group_size)

    def _state_slots(self, limits: Limits) -> int:
        """Return how many recurrent states sampling holds: each row's, and each prompt's also while it is prefilled."""
        if self._config.multi_turn:
            return 3 * limits.sampling_rows
        return self._rows(limits) + 2 * min(limits.sampling_rows, self._config.prompts_per_step)

    def _fullest_cache(self, limits: Limits) -> int:
        """Return the tokens that a step would cache if every completion ran to its limit."""
        config = self._config
        page = PAGE_SIZE[self._device_type]
        if config.multi_turn:  # the whole cache is set up, since nobody knows what turns will come
            return 2 * limits.sampling_rows * (self._sequence_tokens + 2 * page)
        prompts = config.prompts_per_step * (self._prompt_tokens + page // 2)
        completions = self._rows(limits) * (config.reply_tokens + page)
        return prompts + completions

    def _drawing_per_row(self) -> int:
        """Return the bytes that it takes to draw a row's token: a few float32 copies of its logits."""
        sampling = self._config.sampling
        copies = 3
        if sampling.top_p < 1 and not sampling.top_k:
            copies += 5
        if sampling.repetition_penalty != 1:
            copies += 3
        return 4 * copies * self._policy.vocabulary
