"""A policy, perhaps a critic, and their optimizer, on one process's devices."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from headway.core.config import Config
from headway.core.protocol import Batch, Estimate, Estimates, Update, Updated
from headway.learner import tensors
from headway.learner.objective import Objective
from headway.learner.optimizer import Optimizer
from headway.model.head import ValueHead
from headway.model.network import Network


class Learner:
    def __init__(self, config: Config, policy: Network, critic: Network | None = None) -> None:
        self._config, self.policy, self._critic = config, policy, critic
        self._objective = Objective(config.algorithm, config.kl.estimator)
        self.parameters: dict[str, nn.Parameter] = {f"policy.{name}": p for name, p in policy.trained.items()}
        self._value_head: ValueHead | None = None
        if config.critic:
            trunk = critic or policy
            self._value_head = ValueHead(trunk.width).to(trunk.device)
            self.parameters |= dict(self._value_head.named_parameters("value_head"))
            self.parameters |= {f"critic.{name}": p for name, p in critic.trained.items()} if critic else {}
        self._optimizer = Optimizer(self.parameters, config.optimizer, scaled=policy.dtype == torch.float16)

    @torch.no_grad()
    def estimate(self, request: Estimate) -> list[Estimates]:
        return [estimates for batch in request.batches for estimates in self._estimate(batch, request)]

    def update(self, request: Update) -> Updated:
        """Take one optimizer step, unless its loss or a gradient is not finite."""
        for network in filter(None, (self.policy, self._critic)):
            network.activation_checkpointing = request.limits.activation_checkpointing
        try:
            while True:
                loss = self.gradient(request)
                norm, applied = (
                    self._optimizer.step(request.lr, request.critic_lr) if math.isfinite(loss) else (math.nan, False)
                )
                if applied or not (math.isfinite(loss) and self._optimizer.lower_loss_scale()):
                    break
        finally:
            self._optimizer.zero_grad()
        tokens = sum(int(item.trained.sum()) for batch in request.batches for item in batch)
        return Updated(loss=loss, grad_norm=norm, applied=applied, tokens=tokens, sums=dict(self._objective.sums))

    def gradient(self, request: Update) -> float:
        """Leave the update's gradient, times the loss scale, in the parameters, and return its loss."""
        self._optimizer.zero_grad()
        self._objective.sums.clear()
        shares: list[Callable[[Batch, Update], Tensor]] = []
        if request.policy or not self._critic:
            shares.append(self._policy_share)
        if self._critic:
            shares.append(self._critic_share)
        total = 0.0
        for batch in request.batches:
            for share in shares:
                loss = share(batch, request)
                (loss * self._optimizer.loss_scale).backward()
                total += float(loss.detach())
        return total

    def save(self, folder: Path) -> dict[str, int]:
        return tensors.save(self.parameters, folder, "weights") | tensors.save(
            self._optimizer.state(), folder, "optimizer"
        )

    def restore(self, folder: Path) -> None:
        tensors.load_into(self.parameters, folder, "weights")
        tensors.load_into(self._optimizer.state(), folder, "optimizer")

    def _policy_share(self, batch: Batch, request: Update) -> Tensor:
        with torch.set_grad_enabled(request.policy):
            features = self.policy.features(batch)
        loss = torch.zeros((), device=self.policy.device)
        if request.policy:
            temperature, bonus = self._config.sampling.temperature, bool(self._config.algorithm.entropy_bonus)
            logprobs, entropy = self.policy.logprobs(features, batch, temperature, entropy_gradient=bonus)
            loss = self._objective.policy(batch, logprobs, entropy, request.kl_coef)
        return (
            loss if self._critic or not self._value_head else loss + self._value_loss(batch, features.hidden, request)
        )

    def _critic_share(self, batch: Batch, request: Update) -> Tensor:
        assert self._critic
        return self._value_loss(batch, self._critic.features(batch).hidden, request)

    def _value_loss(self, batch: Batch, hidden: Tensor, request: Update) -> Tensor:
        settings = self._config.critic
        assert self._value_head and settings
        return (
            settings.weight
            * request.value_weight
            * self._objective.value(batch, self._value_head(hidden), settings.clip)
        )

    def _estimate(self, batch: Batch, request: Estimate) -> list[Estimates]:
        policy, temperature = self.policy, self._config.sampling.temperature
        found: dict[str, Tensor] = {}
        if request.old or request.values:
            features = policy.features(batch)
            found["old"] = policy.logprobs(features, batch, temperature)[0]
            if request.values and self._value_head:
                found["values"] = self._value_head((self._critic.features(batch) if self._critic else features).hidden)
        if request.reference:
            with policy.as_reference():
                found["reference"] = policy.logprobs(policy.features(batch), batch, temperature)[0]
        ends = np.cumsum([item.trained.sum() for item in batch])[:-1]
        pieces = {name: np.split(values.cpu().numpy(), ends) for name, values in found.items()}
        return [Estimates(**{name: parts[number] for name, parts in pieces.items()}) for number in range(len(batch))]
