"""The fallback sampler: the model's own `generate` keeps the cache, whatever kind it is, and we choose the tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from headway.model.network import Network
from headway.sampler.drawing import Draft, Drawer


def sample_family(network: Network, drawer: Drawer, drafts: list[Draft], max_new_tokens: int) -> None:
    """Finish drafts that have the same prompt, and so need no padding."""

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        live = [row for row, draft in enumerate(drafts) if not draft.finish]
        if live:
            drawer.extend([drafts[row] for row in live], scores[live].float())
        return torch.zeros_like(scores).scatter_(1, network.tensor([draft.ids[-1:] for draft in drafts]), 1.0)

    def done(ids: Tensor, _: Tensor, **__: Any) -> Tensor:
        return torch.full((len(drafts),), all(draft.finish for draft in drafts), device=ids.device)

    model, ids = network.model, network.tensor(drafts[0].prompt_ids).repeat(len(drafts), 1)
    own_settings, model.generation_config = model.generation_config, GenerationConfig()  # they would fill our gaps
    try:
        with network.autocast():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([done]),
            )
    finally:
        model.generation_config = own_settings
