"""Losses per token. Every tensor is float [tokens]: the trained tokens of some replies, one reply after another."""

from __future__ import annotations

import torch
from torch import Tensor

from headway.config.algorithm import Algorithm


def ratio(logprobs: Tensor, old: Tensor, lengths: list[int], level: str) -> Tensor:
    """Return π/π_old for each token: its own, or its reply's geometric mean or product."""
    log_ratio = logprobs - old
    if level != "token":
        completions = log_ratio.split(lengths)
        log_ratio = torch.cat([(r.mean() if level == "sequence" else r.sum()).expand(len(r)) for r in completions])
    return log_ratio.clamp(-20, 20).exp()


def policy_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], algorithm: Algorithm
) -> tuple[Tensor, Tensor]:
    """Return the loss, and whether a clip acted."""
    rho = ratio(logprobs, old, lengths, algorithm.ratio)
    if algorithm.loss == "cispo":
        return -rho.detach().clamp(max=algorithm.cispo_cap) * advantages * logprobs, rho > algorithm.cispo_cap
    unclipped = -advantages * rho
    loss = torch.maximum(unclipped, -advantages * rho.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high))
    if algorithm.dual_clip:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * algorithm.dual_clip), loss)
    return loss, loss != unclipped


def importance_weight(old: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Return the truncated weight that corrects for having sampled from slightly different arithmetic."""
    return (old - sampler_logprobs).exp().clamp(max=cap).detach()


def value_loss(values: Tensor, old: Tensor, targets: Tensor, clip: float) -> Tensor:
    error = (values - targets).square()
    if clip:
        error = torch.maximum(error, (values.clamp(old - clip, old + clip) - targets).square())
    return error / 2
