"""From logits to tokens, on the device. A token's randomness depends only on its reply's seed and its position.

Tokens are drawn in bursts. The host uploads a burst's random numbers ahead, and reads its tokens once it is over.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headway.config.tables import Sampling
from headway.inference.builtin.sequence import Sequence
from headway.models.devices import upload
from headway.protocol import Sample, SampleTurns
from headway.utils.progress import tick

Decode = Callable[[list[int]], str]

_NO_TOKEN = -1
_DIGIT_BITS = 10


class NotFiniteError(ArithmeticError):
    """The model's logits are NaN or infinite."""


class Burst(NamedTuple):
    """What the device needs to draw several tokens for each row. It is updated in place, as a CUDA graph requires."""

    step: Tensor  # [1]: how many steps have been taken
    tokens: Tensor  # [rows]: the newest
    remaining: Tensor  # [rows]: tokens that a row may still get. None, after EOS or in a row that only pads
    slots: Tensor  # [rows]
    randoms: Tensor  # float64 [steps, rows, 2]
    results: Tensor  # float64 [steps, rows, 2]: each token and its log-prob, so that one read fetches both


class TokenSampler:
    def __init__(self, request: Sample | SampleTurns, decode: Decode, device: torch.device, vocabulary: int) -> None:
        self._sampling, self._greedy, self._eos_ids = request.sampling, request.greedy, request.eos_ids
        self._decode, self._device = decode, device
        self._eos_tensor = upload(np.array([_NO_TOKEN, *sorted(request.eos_ids)], np.int64), device)
        self._spare_slot = request.limits.sampling_rows  # for rows that only pad
        self._seen: Tensor | None = None  # bool [slots, vocabulary], for the repetition penalty
        if self._sampling.repetition_penalty != 1:
            self._seen = torch.zeros(self._spare_slot + 1, vocabulary, dtype=torch.bool, device=device)

    def assign_slots(self, sequences: list[Sequence], slots: list[int]) -> None:
        """Note which tokens these sequences already hold."""
        if self._seen is not None:
            width = self._seen.shape[1]
            seen = [slot * width + np.unique(own.context) for own, slot in zip(sequences, slots, strict=True)]
            self._seen.index_fill_(0, upload(np.array(slots, np.int64), self._device), False)
            self._seen.view(-1).index_fill_(0, upload(np.concatenate(seen), self._device), True)

    def draw_one(self, sequences: list[Sequence], slots: list[int], logits: Tensor) -> None:
        """Add a token to each sequence."""
        burst = self.begin(sequences, slots, rows=len(sequences), steps=1)
        self.draw(burst, logits)
        self.collect(sequences, burst, steps=1)

    def begin(self, sequences: list[Sequence], slots: list[int], *, rows: int, steps: int) -> Burst:
        """Upload what is needed for up to so many steps, padded to so many rows."""
        count, state = len(sequences), np.zeros((3, rows), np.int64)
        state[0, :count] = [sequence.ids[-1] if sequence.ids else 0 for sequence in sequences]
        state[1, :count] = [sequence.remaining for sequence in sequences]
        state[2] = slots + [self._spare_slot] * (rows - count)
        randoms = np.zeros((steps, rows, 2))
        positions = np.arange(steps)[:, None] + [len(sequence.ids) for sequence in sequences]
        randoms[:, :count] = uniforms([sequence.seed for sequence in sequences], positions)
        tokens, remaining, own_slots = upload(state, self._device)
        step = torch.zeros(1, dtype=torch.int64, device=self._device)
        results = torch.zeros(randoms.shape, dtype=torch.float64, device=self._device)
        return Burst(step, tokens, remaining, own_slots, upload(randoms, self._device), results)

    def draw(self, burst: Burst, logits: Tensor) -> None:
        """Take one step, without a word to the host. logits: float32 [rows, vocabulary]."""
        temperature = 1.0 if self._greedy else self._sampling.temperature
        probabilities = (logits / temperature if temperature != 1 else logits).softmax(-1)
        penalised = self._penalise(logits, burst.slots)
        if self._greedy:
            tokens = penalised.argmax(-1)
        else:
            weights = probabilities if penalised is logits else (penalised / temperature).softmax(-1)
            tokens = pick(truncate(weights, self._sampling), burst.randoms.index_select(0, burst.step)[0])
        logprobs = probabilities.gather(1, tokens[:, None])[:, 0].clamp(min=1e-38).log()
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, burst.slots * self._seen.shape[1] + tokens, True)

        results = torch.stack([tokens.masked_fill(burst.remaining == 0, _NO_TOKEN).double(), logprobs.double()], dim=-1)
        burst.results.index_copy_(0, burst.step, results[None])
        burst.remaining.sub_(1).clamp_(min=0).masked_fill_((tokens[:, None] == self._eos_tensor).any(-1), 0)
        burst.tokens.copy_(tokens)
        burst.step.add_(1)

    def collect(self, sequences: list[Sequence], burst: Burst, steps: int) -> None:
        """Wait for the burst, add its tokens to the sequences, and finish those that have ended."""
        results = burst.results.cpu().numpy()[:steps, : len(sequences)]
        tokens, logprobs = results[..., 0].T.astype(np.int64), results[..., 1].T
        drawn = tokens != _NO_TOKEN
        for row, step in np.argwhere(drawn & np.isnan(logprobs)):
            place = len(sequences[row].ids) + step + 1
            raise NotFiniteError(f"The model's logits were not finite at token {place} of a reply.")
        rows = zip(sequences, tokens.tolist(), logprobs.tolist(), drawn.sum(1).tolist(), strict=True)
        for sequence, own_tokens, own_logprobs, count in rows:
            self._extend(sequence, own_tokens[:count], own_logprobs[:count])
        tick()

    def _extend(self, sequence: Sequence, tokens: list[int], logprobs: list[float]) -> None:
        before = len(sequence.ids)
        sequence.ids += tokens
        sequence.logprobs += logprobs
        if end := self._stop_string_end(sequence, before):
            del sequence.ids[end:], sequence.logprobs[end:]
        if sequence.ids[-1] in self._eos_ids:
            sequence.finish = "eos"
        elif end:
            sequence.finish = "stop"
        elif not sequence.remaining:
            sequence.finish = "length"

    def _stop_string_end(self, sequence: Sequence, before: int) -> int | None:
        """Return how many tokens it takes to complete a stop string. A burst with none is decoded only once."""
        if not sequence.stop:
            return None
        reach = max(len(stop.encode()) for stop in sequence.stop) + 4  # in tokens
        start, last = max(0, before + 1 - reach), len(sequence.ids)

        def stops_by(end: int) -> bool:
            text = self._decode(sequence.ids[start:end])
            return any(stop in text for stop in sequence.stop)

        return next(filter(stops_by, range(before + 1, last)), last) if stops_by(last) else None

    def _penalise(self, logits: Tensor, slots: Tensor) -> Tensor:
        if self._seen is None:
            return logits
        penalty = self._sampling.repetition_penalty
        penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
        return torch.where(self._seen.index_select(0, slots), penalised, logits)


def uniforms(seeds: list[int], positions: np.ndarray) -> np.ndarray:
    """Return two numbers in [0, 1) for each position, by SplitMix64. positions: [..., seeds]."""
    counters = 2 * positions.astype(np.uint64)[..., None] + np.array([1, 2], np.uint64)
    x = np.array(seeds, np.uint64)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(((x ^ (x >> np.uint64(31))) >> np.uint64(11)) / 2.0**53)


def pick(weights: Tensor, randoms: Tensor) -> Tensor:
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


def truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Return the probabilities, with 0 for the tokens that top-k and top-p rule out."""
    if sampling.top_k:
        ranked, tokens = probabilities.topk(min(sampling.top_k, probabilities.shape[1]))
        if sampling.top_p < 1:
            cumulative = ranked.cumsum(-1)
            ranked = ranked * (cumulative - ranked < sampling.top_p * cumulative[:, -1:])
        return torch.zeros_like(probabilities).scatter_(1, tokens, ranked)
    if sampling.top_p < 1:
        return probabilities * (probabilities >= _least_in_nucleus(probabilities, sampling.top_p))
    return probabilities


def _least_in_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Return the smallest probability that top-p keeps, [rows, 1], without sorting the vocabulary.

    A probability has 30 bits, and they sort as it does. They are found ten at a time, from a histogram of the mass by
    those ten bits. The mass is counted in integers, whose sum does not depend on the order in which a GPU adds them.
    """
    bits, mass = probabilities.view(torch.int32), (probabilities * 2**30).round_().int()
    wanted = (mass.sum(-1, keepdim=True).double() * top_p).ceil_().long().clamp_(min=1)
    found, largest = torch.zeros_like(wanted), (1 << _DIGIT_BITS) - 1
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digits = (bits >> shift).bitwise_and_(largest).long()
        histogram = mass.new_zeros(len(mass), largest + 1).scatter_add_(1, digits, mass)
        above = histogram.sum(-1, keepdim=True) - histogram.cumsum(-1)  # the mass that has a larger digit
        digit = (above >= wanted).sum(-1, keepdim=True).clamp_(max=largest)
        wanted = wanted - above.gather(1, digit)
        found += digit << shift
        if shift:
            mass.mul_(digits == digit)
        del digits
    return found.int().view(torch.float32)
