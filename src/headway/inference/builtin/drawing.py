"""From logits to tokens. A token's randomness depends only on its reply's seed and its position."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headway.core.progress import tick
from headway.core.protocol import Advance, Sample
from headway.core.tables import Sampling
from headway.core.types import Finish, Ids, Reply

Decode = Callable[[list[int]], str]


class NotFiniteError(ArithmeticError):
    """The model's logits are NaN or infinite."""


@dataclass(slots=True, eq=False)
class Draft:
    """A reply being written."""

    prompt_ids: Ids
    seed: int
    max_new_tokens: int
    stop: Sequence[str] = ()
    episode: int | None = None  # if another turn may follow this one
    earlier: list[int] = field(default_factory=list)  # the tokens between the prompt and this turn
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def context(self) -> list[int]:
        return [*self.prompt_ids.tolist(), *self.earlier]

    @property
    def cached(self) -> int:
        """How many tokens after the prompt have been run: all but the newest."""
        return len(self.earlier) + len(self.ids) - 1

    def reply(self) -> Reply:
        assert self.finish is not None
        ids, logprobs = np.array(self.ids, np.int32), np.array(self.logprobs, np.float32)
        return Reply(ids=ids, sampled=np.ones(len(ids), np.bool_), logprobs=logprobs, finish=self.finish)


class Drawer:
    def __init__(self, request: Sample | Advance, decode: Decode) -> None:
        self._request, self._sampling, self._decode = request, request.sampling, decode

    def extend(self, drafts: list[Draft], logits: Tensor) -> None:
        """Add a token to each draft, and finish those that end with it. logits: float32 [drafts, vocabulary]."""
        sampling = self._sampling
        temperature = 1.0 if self._request.greedy else sampling.temperature
        probabilities = (logits / temperature if temperature != 1 else logits).softmax(-1)
        penalised = _penalise(logits, drafts, sampling.repetition_penalty)
        if self._request.greedy:
            tokens = penalised.argmax(-1)
        else:
            weights = probabilities if penalised is logits else (penalised / temperature).softmax(-1)
            randoms = uniforms([draft.seed for draft in drafts], [len(draft.ids) for draft in drafts])
            tokens = draw(_truncate(weights, sampling), torch.from_numpy(randoms).to(logits.device))
        logprobs = probabilities.gather(1, tokens[:, None])[:, 0].clamp(min=1e-38).log()
        for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
            if math.isnan(logprob):
                raise NotFiniteError(f"The model's logits were not finite at token {len(draft.ids) + 1} of a reply.")
            draft.ids.append(token)
            draft.logprobs.append(logprob)
            draft.finish = self._finish(draft)
        tick()

    def _finish(self, draft: Draft) -> Finish | None:
        if draft.ids[-1] in self._request.eos_ids:
            return "eos"
        if draft.stop:
            reach = max(len(stop.encode()) for stop in draft.stop) + 4  # in tokens
            tail = self._decode(draft.ids[-reach:])
            if any(stop in tail for stop in draft.stop):
                return "stop"
        return "length" if len(draft.ids) >= draft.max_new_tokens else None


def uniforms(seeds: list[int], positions: list[int]) -> np.ndarray:
    """Return two numbers in [0, 1) for each seed and position, by SplitMix64."""
    counters = 2 * np.array(positions, np.uint64)[:, None] + np.array([1, 2], np.uint64)
    x = np.array(seeds, np.uint64)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(((x ^ (x >> np.uint64(31))) >> np.uint64(11)) / 2.0**53)


def draw(weights: Tensor, randoms: Tensor) -> Tensor:
    """Pick a block of the vocabulary, then a token in it.

    Two short inverse CDFs are faster than one long one, and far less often tipped by rounding in the weights.
    """
    rows, size = weights.shape
    width = 2 ** (size.bit_length() // 2)
    blocks = (F.pad(weights, (0, -size % width)) if size % width else weights).view(rows, -1, width)
    block = _invert(blocks.sum(-1), randoms[:, :1])
    inside = _invert(blocks[torch.arange(rows, device=weights.device), block], randoms[:, 1:])
    return torch.clamp(block * width + inside, max=size - 1)


def _invert(weights: Tensor, randoms: Tensor) -> Tensor:
    cumulative = weights.double().cumsum(-1)
    return (cumulative <= randoms * cumulative[:, -1:]).sum(-1).clamp(max=weights.shape[1] - 1)


def _penalise(logits: Tensor, drafts: list[Draft], penalty: float) -> Tensor:
    if penalty == 1:
        return logits
    seen = np.zeros(logits.shape, np.bool_)
    for row, draft in zip(seen, drafts, strict=True):
        row[draft.prompt_ids] = row[draft.earlier + draft.ids] = True
    penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
    return torch.where(torch.from_numpy(seen).to(logits.device), penalised, logits)


def _truncate(weights: Tensor, sampling: Sampling) -> Tensor:
    if not sampling.top_k and sampling.top_p == 1:
        return weights
    ranked, tokens = weights.topk(min(sampling.top_k or weights.shape[1], weights.shape[1]))
    if sampling.top_p < 1:
        cumulative = ranked.cumsum(-1)
        ranked = ranked * (cumulative - ranked < sampling.top_p * cumulative[:, -1:])
    return torch.zeros_like(weights).scatter_(1, tokens, ranked)
