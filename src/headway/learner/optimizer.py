"""AdamW over named parameters, with clipping, loss scaling, and state that any learner can load."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from headway.config import tables
from headway.distributed.process_group import ProcessGroup
from headway.learner.tensors import LocalTensor

_FIRST_SCALE = 2.0**14
_GROWTH_INTERVAL = 200  # updates without an overflow, after which the loss scale doubles


class Optimizer:
    """AdamW for the policy and the critic, each with its own learning rate. Only matrices get weight decay."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        sharded: Mapping[str, int],
        settings: tables.Optimizer,
        ranks: ProcessGroup,
        *,
        scaled: bool,
    ) -> None:
        """Names start with `policy.`, `critic.` or `value_head.`. `scaled` turns on float16's loss scaling.

        sharded: for each parameter that is only this learner's rows, how many rows there are in all.
        """
        self._sharded = sharded
        self._ranks = ranks
        self._parameters = parameters
        self._max_norm = settings.max_grad_norm
        self._scaled = scaled
        groups = _parameter_groups(parameters, settings.weight_decay)
        self._adam = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
        for p in parameters.values():  # allocated now, so that running out of memory cannot interrupt an update
            self._adam.state[p] = {
                "step": p.new_zeros(()),
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }
        self._scaling = torch.tensor([_FIRST_SCALE, 0.0])  # the scale, and updates since it last changed

    def state(self) -> dict[str, LocalTensor]:
        """Return the live tensors, by parameter name."""
        state = {}
        for name, parameter in self._parameters.items():
            for key, tensor in self._adam.state[parameter].items():
                rows = self._sharded.get(name) if tensor.ndim else None  # the step count is a scalar, never sharded
                state[f"{name}.{key}"] = LocalTensor(tensor, rows)
        state["loss_scaling"] = LocalTensor(self._scaling)
        return state

    @property
    def loss_scale(self) -> float:
        return float(self._scaling[0]) if self._scaled else 1.0

    def lower_loss_scale(self) -> bool:
        """Lower the loss scale after an overflow, and return whether the update is worth computing again."""
        if self.loss_scale <= 1:
            return False
        self._scaling.copy_(torch.tensor([self.loss_scale / 4, 0.0]))
        return True

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def step(self, lr: float, critic_lr: float) -> tuple[float, bool]:
        """Clip the gradients and apply them, unless one is not finite.

        Return the policy's gradient norm before clipping, and whether the step was applied.
        """
        clip_groups = self._clip_groups()
        norms = self._gradient_norms(clip_groups)
        for gradients, norm in zip(clip_groups, norms, strict=True):
            self._unscale_and_clip(list(gradients.values()), norm)
        if not all(map(math.isfinite, norms)):
            return math.nan, False
        for group in self._adam.param_groups:
            group["lr"] = lr if group["policy"] else critic_lr
        self._adam.step()
        self._scaling[1] += self._scaled
        if self._scaling[1] >= _GROWTH_INTERVAL:
            self._scaling.copy_(torch.tensor([self.loss_scale * 2, 0.0]))
        return norms[0], True

    def _clip_groups(self) -> list[dict[str, Tensor]]:
        """Return the gradients by name, in two groups that are clipped apart: the policy's, and a separate critic's.

        The value head belongs to the model that it reads.
        """
        separate_critic = any(name.startswith("critic.") for name in self._parameters)
        policy: dict[str, Tensor] = {}
        critic: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            if parameter.grad is None:
                continue
            if separate_critic and name.startswith(("critic.", "value_head.")):
                critic[name] = parameter.grad
            else:
                policy[name] = parameter.grad
        return [policy, critic]

    def _gradient_norms(self, clip_groups: list[dict[str, Tensor]]) -> list[float]:
        """Return each group's norm over all learners, without the loss scale."""
        # Every learner has all of a replicated gradient, so only the first counts it.
        is_first = self._ranks.rank == 0
        own_squares = []
        for gradients in clip_groups:
            counted = [gradient for name, gradient in gradients.items() if is_first or name in self._sharded]
            own_squares.append(_square_norm(counted))
        squares = self._ranks.sum(torch.tensor(own_squares, dtype=torch.float64))
        return (squares.sqrt() / self.loss_scale).tolist()

    def _unscale_and_clip(self, gradients: list[Tensor], norm: float) -> None:
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        factor = clip / self.loss_scale
        if gradients and factor != 1:
            torch._foreach_mul_(gradients, factor)


def _parameter_groups(parameters: Mapping[str, nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    """Group the parameters by whether they are the policy's and whether they are matrices. Leave out empty groups."""
    groups = []
    for is_policy in (True, False):
        of_model = [p for name, p in parameters.items() if name.startswith("policy.") == is_policy]
        matrices = [p for p in of_model if p.ndim > 1]
        others = [p for p in of_model if p.ndim <= 1]
        if matrices:
            groups.append({"params": matrices, "policy": is_policy, "weight_decay": weight_decay})
        if others:
            groups.append({"params": others, "policy": is_policy, "weight_decay": 0.0})
    return groups


def _square_norm(gradients: list[Tensor]) -> float:
    return float(nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()])) ** 2
