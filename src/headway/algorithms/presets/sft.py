"""Supervised fine-tuning: the completions come from the data, and the loss is their negative log-likelihood.

Every token has an advantage of 1, so the loop, its packing and its recovery are those of the other algorithms.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from headway.algorithms.preset import LossInputs, Preset

if TYPE_CHECKING:
    from torch import Tensor

    from headway.config.algorithm import Algorithm


def nll_loss(tokens: LossInputs, settings: Algorithm) -> tuple[Tensor, None]:
    return -tokens.advantages * tokens.logprobs, None


PRESET = Preset(name="sft", settings={"loss": "nll"}, supervised=True, losses={"nll": nll_loss})
