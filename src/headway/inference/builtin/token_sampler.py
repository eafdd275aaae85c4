"""Draw tokens from logits, on the device.

`TokenSampler.draw` gives each row of a batch its next token:

1. Apply the repetition penalty to the logits of the tokens that the sequence already holds (`_penalise`).
2. Divide by the temperature, and take the softmax.
3. Zero the probabilities that top-k, and then top-p, rule out (`truncate`).
4. Pick a token in proportion to what is left, by inverse CDF (`pick`).

Greedy decoding takes the argmax after step 1 instead, and its log-prob is taken at temperature 1.

The log-prob that is recorded is that of softmax(logits / temperature) over the whole vocabulary, without the penalty,
top-k or top-p. That is what the learner computes, so the two can be compared.

No generator with a state is used. A token's random numbers are a hash of its completion's seed and its position in the
completion (`uniforms`), so they do not depend on what else is in the batch.

Tokens are drawn in bursts of several steps, so that the host waits for the device once a burst and not once a token:

    burst = sampler.begin(...)         # upload the random numbers of all its steps
    for _ in range(steps):
        logits = ...                   # the model's, given burst.tokens
        sampler.draw(burst, logits)    # on the device alone
    sampler.collect(...)               # read the tokens back

A completion ends at an EOS token, at a stop string, or at `max_new_tokens` (`_extend`).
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

Decode = Callable[[list[int]], str]  # token ids to text, for finding stop strings

_NO_TOKEN = -1  # recorded for a row that has finished, or that only pads the batch
_DIGIT_BITS = 10  # of a probability, that `_top_p_threshold` finds in each round


class NotFiniteError(ArithmeticError):
    """The model's logits are NaN or infinite."""


class Burst(NamedTuple):
    """The device's state while it draws several tokens for each row. It is updated in place, as a CUDA graph needs."""

    step: Tensor  # [1]: how many steps have been taken
    tokens: Tensor  # [rows]: each row's newest token, which is the model's next input
    remaining: Tensor  # [rows]: how many more tokens a row may get. 0 after EOS, and in a row that only pads
    slots: Tensor  # [rows]: each row's slot; see `TokenSampler`
    randoms: Tensor  # float64 [steps, rows, 2]: the two uniform numbers that `pick` takes for each token
    results: Tensor  # float64 [steps, rows, 2]: each token and its log-prob, so that one read fetches both


class TokenSampler:
    """Draws tokens by one request's sampling settings, and adds them to its sequences.

    A sequence's row may change from batch to batch, but it keeps one slot while it runs. The slot indexes the table of
    the tokens that it has seen, which the repetition penalty needs.
    """

    def __init__(self, request: Sample | SampleTurns, decode: Decode, device: torch.device, vocabulary: int) -> None:
        self._sampling = request.sampling
        self._greedy = request.greedy
        self._eos_ids = request.eos_ids
        self._decode = decode
        self._device = device
        self._eos_tensor = upload(np.array([_NO_TOKEN, *sorted(request.eos_ids)], np.int64), device)
        self._spare_slot = request.limits.sampling_rows  # for rows that only pad
        self._seen: Tensor | None = None  # bool [slots, vocabulary], for the repetition penalty
        if self._sampling.repetition_penalty != 1:
            self._seen = torch.zeros(self._spare_slot + 1, vocabulary, dtype=torch.bool, device=device)

    def assign_slots(self, sequences: list[Sequence], slots: list[int]) -> None:
        """Clear these slots, and mark in each the tokens that its new sequence already holds, the prompt's included."""
        if self._seen is None:
            return
        vocabulary = self._seen.shape[1]
        flat_indices = [
            slot * vocabulary + np.unique(sequence.context) for sequence, slot in zip(sequences, slots, strict=True)
        ]
        self._seen.index_fill_(0, upload(np.array(slots, np.int64), self._device), False)
        self._seen.view(-1).index_fill_(0, upload(np.concatenate(flat_indices), self._device), True)

    def draw_one(self, sequences: list[Sequence], slots: list[int], logits: Tensor) -> None:
        """Add a token to each sequence, in a burst of one step. logits: float32 [sequences, vocabulary]."""
        burst = self.begin(sequences, slots, rows=len(sequences), steps=1)
        self.draw(burst, logits)
        self.collect(sequences, burst, steps=1)

    def begin(self, sequences: list[Sequence], slots: list[int], *, rows: int, steps: int) -> Burst:
        """Upload what a burst of up to `steps` steps needs. The batch is padded to `rows` rows."""
        count = len(sequences)
        state = np.zeros((3, rows), np.int64)  # tokens, remaining and slots, so that one upload carries all three
        state[0, :count] = [sequence.ids[-1] if sequence.ids else 0 for sequence in sequences]
        state[1, :count] = [sequence.remaining for sequence in sequences]
        state[2] = slots + [self._spare_slot] * (rows - count)

        positions = np.arange(steps)[:, None] + [len(sequence.ids) for sequence in sequences]  # [steps, sequences]
        randoms = np.zeros((steps, rows, 2))
        randoms[:, :count] = uniforms([sequence.seed for sequence in sequences], positions)

        tokens, remaining, row_slots = upload(state, self._device)
        step = torch.zeros(1, dtype=torch.int64, device=self._device)
        results = torch.zeros(randoms.shape, dtype=torch.float64, device=self._device)
        return Burst(step, tokens, remaining, row_slots, upload(randoms, self._device), results)

    def draw(self, burst: Burst, logits: Tensor) -> None:
        """Draw each row's next token, and record it in the burst. logits: float32 [rows, vocabulary].

        Nothing is read back to the host, so this can be captured in a CUDA graph.
        """
        temperature = 1.0 if self._greedy else self._sampling.temperature
        probabilities = (logits / temperature if temperature != 1 else logits).softmax(-1)
        penalised = self._penalise(logits, burst.slots)

        if self._greedy:
            tokens = penalised.argmax(-1)
        else:
            weights = probabilities if penalised is logits else (penalised / temperature).softmax(-1)
            weights = truncate(weights, self._sampling)
            randoms = burst.randoms.index_select(0, burst.step)[0]
            tokens = pick(weights, randoms)

        chosen_probabilities = probabilities.gather(1, tokens[:, None])[:, 0]  # with no penalty, top-k or top-p
        logprobs = chosen_probabilities.clamp(min=1e-38).log()
        self._record(burst, tokens, logprobs)

    def collect(self, sequences: list[Sequence], burst: Burst, steps: int) -> None:
        """Wait for the burst, add its tokens to the sequences, and finish those that have ended.

        Raises NotFiniteError if a token was drawn from logits that were not finite.
        """
        results = burst.results.cpu().numpy()[:steps, : len(sequences)]
        tokens = results[..., 0].T.astype(np.int64)  # [sequences, steps]
        logprobs = results[..., 1].T
        drawn = tokens != _NO_TOKEN

        not_finite = np.argwhere(drawn & np.isnan(logprobs))
        if len(not_finite):
            row, step = not_finite[0]
            place = len(sequences[row].ids) + step + 1
            raise NotFiniteError(f"The model's logits were not finite at token {place} of a reply.")

        rows = zip(sequences, tokens.tolist(), logprobs.tolist(), drawn.sum(1).tolist(), strict=True)
        for sequence, row_tokens, row_logprobs, count in rows:
            self._extend(sequence, row_tokens[:count], row_logprobs[:count])
        tick()

    def _penalise(self, logits: Tensor, slots: Tensor) -> Tensor:
        """Apply the repetition penalty to logits of [rows, vocabulary]. With no penalty, return the same tensor."""
        if self._seen is None:
            return logits
        penalty = self._sampling.repetition_penalty
        penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
        return torch.where(self._seen.index_select(0, slots), penalised, logits)

    def _record(self, burst: Burst, tokens: Tensor, logprobs: Tensor) -> None:
        """Store one step's tokens and log-probs, both [rows], and move the burst on to its next step."""
        if self._seen is not None:
            vocabulary = self._seen.shape[1]
            self._seen.view(-1).index_fill_(0, burst.slots * vocabulary + tokens, True)

        recorded_tokens = tokens.masked_fill(burst.remaining == 0, _NO_TOKEN)
        results = torch.stack([recorded_tokens.double(), logprobs.double()], dim=-1)
        burst.results.index_copy_(0, burst.step, results[None])

        burst.remaining.sub_(1).clamp_(min=0)
        is_eos = (tokens[:, None] == self._eos_tensor).any(-1)
        burst.remaining.masked_fill_(is_eos, 0)
        burst.tokens.copy_(tokens)
        burst.step.add_(1)

    def _extend(self, sequence: Sequence, tokens: list[int], logprobs: list[float]) -> None:
        """Append a burst's tokens, drop any that follow a stop string, and set `finish` if the sequence has ended."""
        before = len(sequence.ids)
        sequence.ids += tokens
        sequence.logprobs += logprobs
        stop_end = self._stop_string_end(sequence, before)
        if stop_end:
            del sequence.ids[stop_end:]
            del sequence.logprobs[stop_end:]
        if sequence.ids[-1] in self._eos_ids:
            sequence.finish = "eos"
        elif stop_end:
            sequence.finish = "stop"
        elif not sequence.remaining:
            sequence.finish = "length"

    def _stop_string_end(self, sequence: Sequence, before: int) -> int | None:
        """Return the completion's length at the token that completes a stop string, or None if there is no such token.

        `before` is its length before this burst. A burst with no stop string is decoded only once.
        """
        if not sequence.stop:
            return None
        reach = max(len(stop.encode()) for stop in sequence.stop) + 4  # how many tokens back a stop string may begin
        start = max(0, before + 1 - reach)
        length = len(sequence.ids)

        def stops_by(end: int) -> bool:
            text = self._decode(sequence.ids[start:end])
            return any(stop in text for stop in sequence.stop)

        if not stops_by(length):
            return None
        for end in range(before + 1, length):
            if stops_by(end):
                return end
        return length


def uniforms(seeds: list[int], positions: np.ndarray) -> np.ndarray:
    """Return two numbers in [0, 1) for each position. positions: [..., seeds]. The result is float64 [..., seeds, 2].

    Position p gets outputs 2p + 1 and 2p + 2 of SplitMix64, a generator that can jump straight to any of its outputs.
    """
    counters = 2 * positions.astype(np.uint64)[..., None] + np.array([1, 2], np.uint64)
    x = np.array(seeds, np.uint64)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    x = x ^ (x >> np.uint64(31))
    top_bits = x >> np.uint64(11)  # the 53 that a float64 holds
    return np.asarray(top_bits / 2.0**53)


def pick(weights: Tensor, randoms: Tensor) -> Tensor:
    """Return a token for each row, [rows], drawn in proportion to its weight.

    weights: [rows, vocabulary], which need not add up to 1. randoms: [rows, 2], uniform in [0, 1).
    The first number picks a block of the vocabulary, and the second a token in that block. Two short inverse CDFs are
    faster than one long one, and rounding in the weights changes their outcome far less often.
    """
    rows, vocabulary = weights.shape
    block_size = 2 ** (vocabulary.bit_length() // 2)  # about the square root
    padding = -vocabulary % block_size
    if padding:
        weights = F.pad(weights, (0, padding))
    blocks = weights.view(rows, -1, block_size)

    block = _inverse_cdf(blocks.sum(-1), randoms[:, :1])
    weights_in_block = blocks[torch.arange(rows, device=weights.device), block]
    offset = _inverse_cdf(weights_in_block, randoms[:, 1:])
    return torch.clamp(block * block_size + offset, max=vocabulary - 1)


def _inverse_cdf(weights: Tensor, randoms: Tensor) -> Tensor:
    """Return the first index at which each row's running sum exceeds a random share of its total.

    weights: [rows, choices]. randoms: [rows, 1]. The result is [rows].
    """
    cumulative = weights.double().cumsum(-1)
    threshold = randoms * cumulative[:, -1:]
    index = (cumulative <= threshold).sum(-1)
    return index.clamp(max=weights.shape[1] - 1)


def truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Return the probabilities, [rows, vocabulary], with 0 for the tokens that top-k and top-p rule out.

    With both, top-p is a share of the mass that top-k has left. The result is not normalised again.
    """
    if sampling.top_k:
        ranked, tokens = probabilities.topk(min(sampling.top_k, probabilities.shape[1]))
        if sampling.top_p < 1:
            cumulative = ranked.cumsum(-1)
            mass_before = cumulative - ranked
            in_nucleus = mass_before < sampling.top_p * cumulative[:, -1:]
            ranked = ranked * in_nucleus
        return torch.zeros_like(probabilities).scatter_(1, tokens, ranked)
    if sampling.top_p < 1:
        in_nucleus = probabilities >= _top_p_threshold(probabilities, sampling.top_p)
        return probabilities * in_nucleus
    return probabilities


def _top_p_threshold(probabilities: Tensor, top_p: float) -> Tensor:
    """Return the smallest probability that top-p keeps, [rows, 1], without sorting the vocabulary.

    This is a radix select. A float32 in [0, 1] uses 30 bits, which sort as an integer in the same order as the float.
    The threshold's bits are found one ten-bit digit at a time, highest first, from a histogram of the mass by that
    digit. The mass is counted in integers, whose sum does not depend on the order in which a GPU adds them.
    """
    bits = probabilities.view(torch.int32)
    mass = (probabilities * 2**30).round_().int()
    total = mass.sum(-1, keepdim=True)
    wanted = (total.double() * top_p).ceil_().long().clamp_(min=1)  # the mass that the nucleus still lacks
    threshold_bits = torch.zeros_like(wanted)
    largest_digit = (1 << _DIGIT_BITS) - 1
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digits = (bits >> shift).bitwise_and_(largest_digit).long()  # [rows, vocabulary]
        histogram = mass.new_zeros(len(mass), largest_digit + 1).scatter_add_(1, digits, mass)
        above = histogram.sum(-1, keepdim=True) - histogram.cumsum(-1)  # the mass that has a larger digit
        digit = (above >= wanted).sum(-1, keepdim=True).clamp_(max=largest_digit)  # the lowest that the nucleus needs
        wanted = wanted - above.gather(1, digit)
        threshold_bits += digit << shift
        if shift:
            mass.mul_(digits == digit)  # only the tokens that share this digit go on to the next round
        del digits
    return threshold_bits.int().view(torch.float32)
