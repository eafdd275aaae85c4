"""The fallback sampler: the model's own `generate` keeps the cache, whatever kind it is, and we choose the tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from headway.inference.builtin.sequence import Sequence
from headway.inference.builtin.token_sampler import TokenSampler
from headway.models.policy import PolicyModel
from headway.protocol import Limits


class PlainSampler:
    """Stands in for `Engine` when the model cannot use the paged KV cache. It runs one context at a time."""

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
        """Finish the first sequence, and others that have the same context and so need no padding."""
        first = self._waiting[0]
        context = first.context
        rows_that_fit = self._limits.cache_tokens // first.max_length
        rows = max(1, min(self._limits.sampling_rows, rows_that_fit))
        same_context = [sequence for sequence in self._waiting if sequence.context == context]
        self._generate(same_context[:rows])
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
        ids = policy.tensor(sequences[0].context).repeat(len(sequences), 1)
        tree_attention = policy.fast.prefix_tree
        own_settings = model.generation_config
        model.generation_config = GenerationConfig()  # or the model's settings would fill in those that we leave out
        policy.use_tree_attention(False)
        try:
            with policy.autocast():
                model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max(sequence.max_new_tokens for sequence in sequences),
                    do_sample=False,
                    logits_processor=LogitsProcessorList([choose]),
                    stopping_criteria=StoppingCriteriaList([done]),
                )
        finally:
            model.generation_config = own_settings
            policy.use_tree_attention(tree_attention)
