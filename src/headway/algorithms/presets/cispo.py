"""CISPO (MiniMax, 2025): cap the ratio as a weight, instead of clipping it, so that every token keeps a gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headway.algorithms.preset import LossInputs, Preset

if TYPE_CHECKING:
    from torch import Tensor

    from headway.config.algorithm import Algorithm


def cispo_loss(tokens: LossInputs, settings: Algorithm) -> tuple[Tensor, Tensor]:
    weight = tokens.ratio.detach().clamp(max=settings.cispo_cap)
    return -weight * tokens.advantages * tokens.logprobs, tokens.ratio > settings.cispo_cap


PRESET = Preset(name="cispo", settings={"scale": "group", "loss": "cispo"}, losses={"cispo": cispo_loss})
