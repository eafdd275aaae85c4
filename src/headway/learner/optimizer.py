"""AdamW over named parameters, with clipping, loss scaling, and state that any learner can load."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from headway.config import tables
from headway.distributed.process_group import ProcessGroup
from headway.learner.tensors import LocalTensor

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**14, 200


class Optimizer:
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
        self._sharded, self._ranks = sharded, ranks
        self._parameters, self._max_norm, self._scaled = parameters, settings.max_grad_norm, scaled
        groups = [
            {"params": members, "policy": policy, "weight_decay": settings.weight_decay * matrix}
            for policy in (True, False)
            for matrix in (True, False)
            if (
                members := [
                    p for n, p in parameters.items() if (n.startswith("policy."), p.ndim > 1) == (policy, matrix)
                ]
            )
        ]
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
        moments = {
            f"{name}.{key}": LocalTensor(x, self._sharded.get(name) if x.ndim else None)
            for name, p in self._parameters.items()
            for key, x in self._adam.state[p].items()
        }
        return moments | {"loss_scaling": LocalTensor(self._scaling)}

    @property
    def loss_scale(self) -> float:
        return float(self._scaling[0]) if self._scaled else 1.0

    def lower_loss_scale(self) -> bool:
        """After an overflow: return whether the update is worth computing again."""
        if self.loss_scale <= 1:
            return False
        self._scaling.copy_(torch.tensor([self.loss_scale / 4, 0.0]))
        return True

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def step(self, lr: float, critic_lr: float) -> tuple[float, bool]:
        """Return the policy's gradient norm before clipping, and whether all was finite and so was applied."""
        graded = {name: p for name, p in self._parameters.items() if p.grad is not None}
        apart = ("critic.", "value_head.") if any(name.startswith("critic.") for name in self._parameters) else ()
        parts = [[p for name, p in graded.items() if name.startswith(apart) == critic] for critic in (False, True)]
        gradients = [[p.grad for p in part if p.grad is not None] for part in parts]
        # Every learner has all of a replicated gradient, so only the first counts it.
        counted = {id(p) for name, p in graded.items() if name in self._sharded or not self._ranks.rank}
        own = [[p.grad for p in part if id(p) in counted and p.grad is not None] for part in parts]
        squares = torch.tensor([_square_norm(part) for part in own], dtype=torch.float64)
        norms = (self._ranks.sum(squares).sqrt() / self.loss_scale).tolist()
        for part, norm in zip(gradients, norms, strict=True):  # a separate critic is clipped by itself
            factor = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
            if part and factor / self.loss_scale != 1:
                torch._foreach_mul_(part, factor / self.loss_scale)
        if not all(map(math.isfinite, norms)):
            return math.nan, False
        for group in self._adam.param_groups:
            group["lr"] = lr if group["policy"] else critic_lr
        self._adam.step()
        self._scaling[1] += self._scaled
        if self._scaling[1] >= _GROWTH_INTERVAL:
            self._scaling.copy_(torch.tensor([self.loss_scale * 2, 0.0]))
        return norms[0], True


def _square_norm(gradients: list[Tensor]) -> float:
    return float(nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()])) ** 2
