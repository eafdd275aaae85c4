"""The fallback sampler: the model's own `generate` keeps the cache, whatever kind it is, and we choose the tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from headway.inference.builtin.drawing import Draft, Drawer
from headway.models.policy import PolicyModel


class PlainSampler:
    def __init__(self, network: PolicyModel, drawer: Drawer, rows: int) -> None:
        self._network, self._drawer, self._rows = network, drawer, rows
        self._waiting: list[Draft] = []

    def add(self, drafts: Sequence[Draft]) -> None:
        self._waiting += drafts

    def forget(self, episode: int) -> None:
        """Nothing is kept between turns."""

    def step(self) -> None:
        """Finish the first draft, and others that have the same context and so need no padding."""
        context = self._waiting[0].context
        _finish(
            self._network, self._drawer, [draft for draft in self._waiting if draft.context == context][: self._rows]
        )
        self._waiting = [draft for draft in self._waiting if not draft.finish]


def _finish(network: PolicyModel, drawer: Drawer, drafts: list[Draft]) -> None:
    def choose(_: Tensor, scores: Tensor) -> Tensor:
        live = [row for row, draft in enumerate(drafts) if not draft.finish]
        if live:
            drawer.extend([drafts[row] for row in live], scores[live].float())
        return torch.zeros_like(scores).scatter_(1, network.tensor([draft.ids[-1:] for draft in drafts]), 1.0)

    def done(ids: Tensor, _: Tensor, **__: Any) -> Tensor:
        return torch.full((len(drafts),), all(draft.finish for draft in drafts), device=ids.device)

    model, ids = network.model, network.tensor(drafts[0].context).repeat(len(drafts), 1)
    own_settings, model.generation_config = model.generation_config, GenerationConfig()  # they would fill our gaps
    try:
        with network.autocast():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(draft.max_new_tokens for draft in drafts),
                do_sample=False,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([done]),
            )
    finally:
        model.generation_config = own_settings
