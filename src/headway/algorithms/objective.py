"""One micro-batch's share of the loss, and the statistics that go with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.algorithms import control, losses
from headway.config.algorithm import Algorithm
from headway.config.functions import Function
from headway.errors import InputError, summarize
from headway.models.devices import upload
from headway.protocol import MicroBatch
from headway.types import Floats


class Objective:
    """Losses are weighted sums over tokens, so the shares of an update's micro-batches simply add up."""

    def __init__(self, algorithm: Algorithm, kl_estimator: str) -> None:
        self._algorithm, self._kl_estimator = algorithm, kl_estimator
        self._custom: Callable[..., Any] | None = (
            algorithm.loss.load() if isinstance(algorithm.loss, Function) else None
        )
        self._sums: dict[str, Tensor] = {}  # they stay on the device, since reading one would stall the host

    def take_sums(self) -> dict[str, float]:
        """Return the statistics, summed over the tokens since the last call."""
        sums, self._sums = self._sums, {}
        return {name: float(total) for name, total in sums.items()}

    def policy(
        self, batch: MicroBatch, logprobs: Tensor, entropy: Tensor, kl_coef: float, *, compare_sampler: bool = True
    ) -> Tensor:
        algorithm, lengths = self._algorithm, [int(sample.loss_mask.sum()) for sample in batch]
        advantages = _join((sample.advantages for sample in batch), logprobs)
        on_policy = batch[0].estimates.old is None  # then this is the step's only update, and no extra pass was made
        old = logprobs.detach() if on_policy else _join((sample.estimates.old for sample in batch), logprobs)

        if self._custom:
            loss = self._custom_loss(self._custom, logprobs, old, advantages, lengths)
        else:
            loss, clipped = losses.policy_loss(logprobs, old, advantages, lengths, algorithm)
            self._count(clip_fraction=clipped)
        if compare_sampler:
            sampled = _join((sample.sampler_logprobs for sample in batch), logprobs)
            self._count(sampler_gap=(old - sampled).abs())
            if algorithm.importance_cap:
                loss = loss * losses.importance_weight(old, sampled, algorithm.importance_cap)
        if kl_coef:
            reference = _join((sample.estimates.reference for sample in batch), logprobs)
            loss = loss + kl_coef * control.kl(logprobs - reference, self._kl_estimator, torch)
        if algorithm.entropy_bonus:
            loss = loss - algorithm.entropy_bonus * entropy
        self._count(entropy=entropy)
        return (loss * _join((np.full(n, sample.weight) for n, sample in zip(lengths, batch, strict=True)), loss)).sum()

    def value(self, batch: MicroBatch, values: Tensor, clip: float) -> Tensor:
        """Return the value loss, summed over tokens."""
        old = _join((sample.estimates.values for sample in batch), values)
        loss = losses.value_loss(values, old, _join((sample.value_targets for sample in batch), values), clip)
        self._count(value_loss=loss)
        return loss.sum()

    def _count(self, **per_token: Tensor) -> None:
        for name, values in per_token.items():
            self._sums[name] = self._sums.get(name, 0) + values.detach().sum().double()

    @staticmethod
    def _custom_loss(
        function: Callable[..., Any], logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int]
    ) -> Tensor:
        """Call the user's loss reply by reply, so that it cannot depend on the micro-batch split."""
        parts = []
        for lp, before, gain in zip(
            logprobs.split(lengths), old.split(lengths), advantages.split(lengths), strict=True
        ):
            try:
                part = function(logprobs=lp, old_logprobs=before, advantages=gain)
            except Exception as error:
                raise InputError(f"algorithm.loss raised {summarize(error)}") from error
            if not (isinstance(part, Tensor) and part.shape == lp.shape and part.requires_grad):
                raise InputError("algorithm.loss must return one loss a token: a tensor computed from `logprobs`.")
            parts.append(part)
        return torch.cat(parts)


def _join(arrays: Iterable[Floats | None], like: Tensor) -> Tensor:
    joined = np.concatenate([array for array in arrays if array is not None])
    return upload(joined, like.device).to(like.dtype)
