"""The fallback sampler: the model's own `generate` keeps the cache, whatever kind it is, and we choose the tokens."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from headway.inference.builtin.sequence import Sequence
from headway.inference.builtin.token_sampler import TokenSampler
from headway.models.policy import PolicyModel
from headway.models.tokens import Tokens
from headway.protocol import Limits


class PlainSampler:
    """Stands in for `Engine` when the model cannot use the paged KV cache. A batch runs until its last row ends."""

    def __init__(self, policy: PolicyModel, sampler: TokenSampler, limits: Limits) -> None:
        self._policy = policy
        self._sampler = sampler
        self._limits = limits
        self._waiting: list[Sequence] = []

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def forget(self, episode: int) -> None:
        """Nothing is kept between turns."""

    def step(self) -> None:
        """Finish the longest sequence, and as many of those nearest to it in length as fit in a batch."""
        self._waiting.sort(key=lambda sequence: -sequence.length)
        first = self._waiting[0]
        rows_that_fit = self._limits.cache_tokens // first.max_length
        rows = max(1, min(self._limits.sampling_rows, rows_that_fit))
        # Every row runs for as long as any, so with more tokens to go, one could take another past the model's context.
        batch = [sequence for sequence in self._waiting if sequence.remaining == first.remaining]
        if not self._policy.fast.left_padding:
            batch = [sequence for sequence in batch if sequence.length == first.length]
        self._generate(batch[:rows])
        self._waiting = [sequence for sequence in self._waiting if not sequence.finish]

    def _generate(self, sequences: list[Sequence]) -> None:
        policy = self._policy
        model = self._policy.model

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            """Draw the tokens, and return scores of [rows, vocabulary] that make a greedy `generate` take them."""
            live = [row for row, sequence in enumerate(sequences) if not sequence.finish]
            if live:
                logits = scores[policy.tensor(live)].float()
                self._sampler.draw_one([sequences[row] for row in live], live, logits)
            newest_tokens = [sequence.ids[-1:] for sequence in sequences]
            return torch.zeros_like(scores).scatter_(1, policy.tensor(newest_tokens), 1.0)

        def done(ids: Tensor, _: Tensor, **__: Any) -> Tensor:
            return torch.full((len(sequences),), all(sequence.finish for sequence in sequences), device=ids.device)

        self._sampler.assign_slots(sequences, list(range(len(sequences))))
        width = sequences[0].length
        contexts = policy.tokens([sequence.with_pictures for sequence in sequences])
        tokens = Tokens.stacked([context.padded(width - len(context.ids), 0) for context in contexts])
        mask = np.arange(width) >= np.array([[width - sequence.length] for sequence in sequences])
        own_settings = model.generation_config
        model.generation_config = GenerationConfig()  # or the model's settings would fill in those that we leave out
        try:
            with policy.own_attention(), policy.autocast(), policy.showing_pictures(tokens) as inputs:
                model.generate(
                    **inputs,
                    attention_mask=policy.tensor(mask),
                    max_new_tokens=sequences[0].remaining,
                    do_sample=False,
                    logits_processor=LogitsProcessorList([choose]),
                    stopping_criteria=StoppingCriteriaList([done]),
                )
        finally:
            model.generation_config = own_settings
