"""Log-probs from hidden states, a few rows at a time, so that memory never holds tokens × vocabulary."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headway.models.kernels.cpu.learning import LearningKernels
from headway.utils.progress import tick

CHUNK_LOGITS = {"cpu": 7 << 20, "cuda": 1 << 27}  # how many logits are held at once
_CACHED_LOGITS = 1 << 19  # that stay in a CPU's cache from one pass over them to the next


@dataclass(frozen=True, slots=True)
class Head:
    """The model's output layer, with whatever its config says is done to the logits. The load-time check tests it."""

    layer: nn.Module
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None
    kernels: LearningKernels | None = None  # see `with_kernels`

    @classmethod
    def of(cls, layer: nn.Module, config: Any) -> Head:
        """Wrap an output layer, with the scale and the soft cap that the model's config gives."""
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        scale = multiplier / divisor
        return cls(layer, config.vocab_size, scale, getattr(config, "final_logit_softcapping", None))

    @torch.no_grad()
    def centred(self) -> Head:
        """Return a head with the same softmax and logits near 0, where half precision is fine enough for them."""
        layer = self.layer
        if self.softcap or type(layer) is not nn.Linear or layer.weight.requires_grad:
            return self
        twin = nn.Linear(layer.in_features, layer.out_features, device="meta")
        weight = layer.weight.float() - layer.weight.float().mean(0)
        twin.weight = nn.Parameter(weight.to(layer.weight.dtype), requires_grad=False)
        twin.bias = layer.bias
        return replace(self, layer=twin)

    def with_kernels(self, kernels: LearningKernels) -> Head:
        """Return a head that uses the CPU's kernels, if they suit its layer."""
        layer = self.layer
        is_plain = type(layer) is nn.Linear and layer.bias is None and not layer.weight.requires_grad
        suits = is_plain and kernels.rowwise.can_take(layer.get_parameter("weight").T)
        return replace(self, kernels=kernels) if suits else self

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [tokens, width] to float32 [tokens, vocabulary]."""
        return self._to_logits(self.layer(hidden))

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, *, entropy_gradient: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the targets' log-probs and the entropies, both float32 [tokens].

        hidden: [tokens, width]. targets: [tokens]. The entropies carry a gradient only with `entropy_gradient`.
        """
        trained = any(parameter.requires_grad for parameter in self.layer.parameters())
        needs_gradient = torch.is_grad_enabled() and (trained or hidden.requires_grad)
        chunk_rows = max(16, CHUNK_LOGITS.get(hidden.device.type, 1 << 24) // self.vocabulary)

        plain = functools.partial(self._chunk, temperature=temperature, entropy_gradient=entropy_gradient)
        compute: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
        if needs_gradient and (trained or entropy_gradient):  # the backward pass computes each chunk's logits again
            compute = functools.partial(checkpoint, plain, use_reentrant=False, preserve_rng_state=False)
        elif needs_gradient or self.kernels:
            method = self._chunk_by_kernels if self.kernels else self._chunk_with_early_gradient
            compute = functools.partial(method, temperature=temperature)
            if hidden.is_cpu:  # there only a few rows at a time are cast to float32
                chunk_rows *= 4 // hidden.dtype.itemsize
        else:
            compute = plain

        chunks = map(compute, hidden.split(chunk_rows), targets.split(chunk_rows))
        logprobs, entropies = zip(*chunks, strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _chunk(
        self, hidden: Tensor, targets: Tensor, *, temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        """Return one chunk's log-probs and entropies, both [rows]. hidden: [rows, width]. targets: [rows]."""
        tick()
        all_logprobs = self._to_logits(self.layer(hidden), temperature).log_softmax(-1)
        for_entropy = all_logprobs if entropy_gradient else all_logprobs.detach()
        logprobs = all_logprobs.gather(1, targets[:, None])[:, 0]
        entropy = -for_entropy.exp().mul(for_entropy).nansum(-1)
        return logprobs, entropy

    def _chunk_with_early_gradient(
        self, hidden: Tensor, targets: Tensor, *, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Do as `_chunk` does for a frozen layer, without keeping the logits or computing them again.

        A log-prob depends on its own row alone, so its gradient can be taken now and merely scaled later.
        """
        tick()
        leaf = hidden.detach().requires_grad_()
        raw = self.layer(leaf)
        grad_raw = torch.empty_like(raw)
        part_rows = max(1, _CACHED_LOGITS // raw.shape[1] if raw.is_cpu else len(raw))
        parts = zip(
            raw.detach().split(part_rows), targets[:, None].split(part_rows), grad_raw.split(part_rows), strict=True
        )
        results = [self._logprobs_and_gradient(part, ids, out, temperature) for part, ids, out in parts]
        logprobs, entropy = map(torch.cat, zip(*results, strict=True))
        return logprobs + self._carrier(hidden, torch.autograd.grad(raw, leaf, grad_raw)[0], temperature), entropy

    def _chunk_by_kernels(self, hidden: Tensor, targets: Tensor, *, temperature: float) -> tuple[Tensor, Tensor]:
        """Do as `_chunk_with_early_gradient` does, with one kernel between the two products."""
        assert self.kernels
        tick()
        matmul, weight = self.kernels.products.matmul, self.layer.get_parameter("weight")
        raw = matmul(hidden.detach().to(weight.dtype), weight.T)
        rule: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap, "temperature": temperature}
        logprobs, entropy = self.kernels.rowwise.logprobs(raw, targets, **rule)  # `raw` now holds its gradient
        if torch.is_grad_enabled() and hidden.requires_grad:
            logprobs = logprobs + self._carrier(hidden, matmul(raw, weight), temperature)
        return logprobs, entropy

    def _carrier(self, hidden: Tensor, unscaled_gradient: Tensor, temperature: float) -> Tensor:
        """Return zeros, [rows], whose gradient with respect to `hidden` is that of the log-probs."""
        gradient = unscaled_gradient.float() * (-self.scale / temperature)
        return ((hidden - hidden.detach()).float() * gradient).sum(-1)

    def _to_logits(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        """Turn the layer's output into float32 logits: apply the scale, the soft cap and the temperature."""
        logits = raw.float() * self.scale if self.scale != 1 else raw.float()
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits / temperature if temperature != 1 else logits

    def _logprobs_and_gradient(
        self, raw: Tensor, ids: Tensor, out: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Return log-probs and entropies, both [rows]. raw, out: [rows, vocabulary]. ids: [rows, 1].

        `out` gets −∂ log-prob / ∂ raw, without the factor scale / temperature.
        """
        logits = self._to_logits(raw, temperature)
        all_logprobs = logits.log_softmax(-1)
        logprobs = all_logprobs.gather(1, ids)
        probabilities = all_logprobs.softmax(-1)  # which is faster than exp
        entropy = -all_logprobs.mul_(probabilities).nansum(-1)
        gradient = probabilities.scatter_(1, ids, logprobs.expm1())  # p, and p − 1 at the target
        if self.softcap:
            gradient = gradient * (1 - (logits * (temperature / self.softcap)) ** 2)  # the slope of tanh is 1 − tanh²
        out.copy_(gradient)
        return logprobs[:, 0], entropy


class ValueHead(nn.Module):
    """The critic's head, which maps a hidden state to a value. Its output starts at exactly 0.

    The norm keeps one learning rate right for models whose hidden states differ in size.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = nn.Linear(width, 2 * width)
        self.outer = nn.Linear(2 * width, 1)
        for parameter in self.outer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [tokens, width] to [tokens]."""
        normed = nn.functional.layer_norm(hidden.float(), hidden.shape[-1:])
        values: Tensor = self.outer(self.inner(normed).relu())[:, 0]
        return values
