"""Log-probs from hidden states, a few rows at a time, so that memory never holds tokens × vocabulary."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headway.utils.progress import tick

CHUNK_LOGITS = {"cpu": 7 << 20, "cuda": 1 << 27}
_CACHED_LOGITS = 1 << 19  # that stay in a CPU's cache from one pass over them to the next


@dataclass(frozen=True, slots=True)
class Head:
    """The model's output layer, with whatever its config says is done to the logits. The load-time check tests it."""

    layer: nn.Module
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, layer: nn.Module, config: Any) -> Head:
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(layer, config.vocab_size, scale, getattr(config, "final_logit_softcapping", None))

    @torch.no_grad()
    def centred(self) -> Head:
        """Return a head with the same softmax and logits near 0, where half precision is fine enough for them."""
        layer = self.layer
        if self.softcap or type(layer) is not nn.Linear or layer.weight.requires_grad:
            return self
        twin = nn.Linear(layer.in_features, layer.out_features, device="meta")
        weight = layer.weight.float() - layer.weight.float().mean(0)
        twin.weight, twin.bias = nn.Parameter(weight.to(layer.weight.dtype), requires_grad=False), layer.bias
        return replace(self, layer=twin)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._finished(self.layer(hidden))

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, *, entropy_gradient: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the targets' log-probs and the entropies, both float32 [tokens]. hidden: [tokens, width]."""

        def score(rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
            tick()
            everything = self._finished(self.layer(rows), temperature).log_softmax(-1)
            spread = everything if entropy_gradient else everything.detach()
            return everything.gather(1, ids[:, None])[:, 0], -spread.exp().mul(spread).nansum(-1)

        def score_with_slope(rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
            """A log-prob depends on its own row alone, so its gradient can be taken now and merely scaled later."""
            tick()
            raw = self.layer(leaf := rows.detach().requires_grad_())
            slopes, few = torch.empty_like(raw), max(1, _CACHED_LOGITS // raw.shape[1]) if raw.is_cpu else len(raw) or 1
            parts = zip(*(tensor.split(few) for tensor in (raw.detach(), ids[:, None], slopes)), strict=True)
            found = [self._slopes(some, own, out, temperature) for some, own, out in parts]
            logprobs, entropy = map(torch.cat, zip(*found, strict=True))
            slope = torch.autograd.grad(raw, leaf, slopes)[0].float() * (-self.scale / temperature)
            return logprobs + ((rows - rows.detach()).float() * slope).sum(-1), entropy

        def score_again_later(rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
            return checkpoint(score, rows, ids, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]

        trained = any(parameter.requires_grad for parameter in self.layer.parameters())
        if not (torch.is_grad_enabled() and (trained or hidden.requires_grad)):
            method = score
        else:
            method = score_again_later if trained or entropy_gradient else score_with_slope
        size = max(16, CHUNK_LOGITS.get(hidden.device.type, 1 << 24) // self.vocabulary)
        if method is score_with_slope and hidden.is_cpu:  # there it widens only a few rows at a time
            size *= 4 // hidden.dtype.itemsize
        logprobs, entropies = zip(*map(method, hidden.split(size), targets.split(size)), strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _finished(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        logits = raw.float() * self.scale if self.scale != 1 else raw.float()
        logits = torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits
        return logits / temperature if temperature != 1 else logits

    def _slopes(self, raw: Tensor, ids: Tensor, out: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Return log-probs and entropies. `out` gets −∂ log-prob / ∂ raw, but for the scale and the temperature."""
        logits = self._finished(raw, temperature)
        everything = logits.log_softmax(-1)
        logprobs, slopes = everything.gather(1, ids), everything.softmax(-1)  # which is faster than exp
        entropy = -everything.mul_(slopes).nansum(-1)
        slopes.scatter_(1, ids, logprobs.expm1())
        out.copy_(slopes * (1 - (logits * (temperature / self.softcap)) ** 2) if self.softcap else slopes)
        return logprobs[:, 0], entropy


class ValueHead(nn.Module):
    """Starts at exactly 0. The norm keeps one learning rate right for models whose hidden states differ in size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 2 * width), nn.Linear(2 * width, 1)
        for parameter in self.outer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = nn.functional.layer_norm(hidden.float(), hidden.shape[-1:])
        values: Tensor = self.outer(self.inner(normed).relu())[:, 0]
        return values
