"""The inputs on which features are tried."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from headway.config.tables import Sampling
from headway.inference.builtin import session
from headway.inference.builtin.engine import PAGE_SIZE
from headway.models.attention import AttentionSpec, Mixer
from headway.models.kernels import paged
from headway.models.kernels.blockwise import BlockwiseAttention
from headway.models.kernels.cuda.flash import FlashAttention
from headway.models.policy import PolicyModel
from headway.models.prefix_tree import PrefixTree
from headway.models.state_forks import WORTH_A_FORK
from headway.protocol import GenerationRequest, Limits, Sample
from headway.types import Ids, MicroBatch, TrainingSample

# Each prompt's length, and its completions'. A GPU's kernels work in tiles of up to 128 tokens, so it gets longer ones.
_GROUPS = {"cpu": ((7, (4, 2)), (3, (1, 5))), "cuda": ((150, (140, 2)), (3, (1, 70)))}
_LONGEST = 300
_NEW_TOKENS = 4
_LARGE_SCORE = 300
_SHORT_WINDOW = 37


@dataclass(frozen=True, slots=True)
class LayerShape:
    """The head counts, head widths and options of one layer's attention."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    spec: AttentionSpec
    has_sinks: bool = False

    def spec_on(self, device: torch.device, window: int) -> AttentionSpec:
        """Return the spec with made-up sinks if the layer has any, and this window if it has one."""
        sinks = (3 * torch.arange(self.heads).cos()).to(device) if self.has_sinks else None
        return replace(self.spec, window=window if self.spec.window else None, sinks=sinks)


def learning_batch(policy: PolicyModel) -> MicroBatch:
    """Return a small, fixed micro-batch of random tokens: two prompts, with two completions each."""
    random = np.random.default_rng(0)
    batch = []
    for group, (length, completions) in enumerate(_GROUPS[policy.device.type]):
        if policy.mixers and group == 0:  # so that its state is handed on, and not computed for each completion
            length = max(length, WORTH_A_FORK)
        prompt = _tokens(policy, length, random)
        batch += [_sample(group, prompt, _tokens(policy, count, random)) for count in completions]
    return batch


class Recorder:
    """A Layout that notes what each layer gives it, and computes nothing."""

    def __init__(self, policy: PolicyModel) -> None:
        self.attention: list[LayerShape] = []
        self.mixers = 0
        with torch.no_grad():
            policy.run(policy.tensor([[0, 0]]), policy.tensor([[0, 1]]), self, slice(None))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        widths = key.shape[3], value.shape[3]
        has_sinks = spec.sinks is not None
        self.attention.append(LayerShape(query.shape[1], key.shape[1], *widths, replace(spec, sinks=None), has_sinks))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def mix(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        self.mixers += 1
        return torch.zeros_like(hidden)


@torch.no_grad()
def leak_between_completions(policy: PolicyModel, batch: MicroBatch) -> float:
    """Return how much the other completions' hidden states move when the first is changed.

    Rounding cannot hide such a leak.
    """
    changed = [replace(batch[0], ids=batch[0].ids[::-1].copy()), *batch[1:]]
    others = slice(len(batch[0].ids), None)
    before = policy.features(batch).hidden[others]
    after = policy.features(changed).hidden[others]
    return _distance(before, after)


def sampler_gap(policy: PolicyModel, sampling: Sampling) -> float:
    """Sample, and return how far the sampler's log-probs are from the learner's.

    The completions cross a page boundary, and the cache starts full of NaN. On a GPU there are more of them than rows,
    so that a CUDA graph is replayed with other tokens, lengths and pages than those that it was captured with.
    """
    random = np.random.default_rng(1)
    page = PAGE_SIZE[policy.device.type]
    lengths = (2 * page, 3, page - 2) if policy.device.type == "cuda" else (page - 2, 3)  # the first sizes the graph
    prompts = [_tokens(policy, length, random) for length in lengths]
    generations = [
        GenerationRequest(prompt_ids=prompt, seed=seed, max_new_tokens=_NEW_TOKENS)
        for prompt in prompts
        for seed in (1, 2)
    ]
    return gap_in_sampling(policy, generations, sampling)


@torch.no_grad()
def gap_in_sampling(policy: PolicyModel, generations: list[GenerationRequest], sampling: Sampling) -> float:
    """Sample these completions, and return how far their log-probs are from the learner's."""
    page = PAGE_SIZE[policy.device.type]
    limits = Limits(
        micro_batch_tokens=_LONGEST, sampling_rows=4, cache_tokens=32 * page, activation_checkpointing=False, merge=True
    )
    sampling = sampling.model_copy(update={"max_new_tokens": _NEW_TOKENS, "stop": [], "temperature": 1.0})
    if policy.shards:
        policy.shards.gather()
    request = Sample(generations=generations, sampling=sampling, eos_ids=frozenset(), limits=limits)
    completions = session.sample(policy, request, decode=str, poison_cache=True)
    policy.release()
    samples = [
        replace(_sample(0, generation.prompt_ids, completion.ids), prompt_pictures=generation.prompt_pictures)
        for generation, completion in zip(generations, completions, strict=True)
    ]
    learned, _ = policy.logprobs(policy.features(samples), samples, temperature=1.0)
    policy.release()
    sampled = np.concatenate([completion.logprobs for completion in completions])
    return float(np.abs(learned.cpu().numpy() - sampled).mean())


def kernel_error(kernel: paged.DecodeKernel, shape: LayerShape, dtype: torch.dtype, device: torch.device) -> float:
    """Return a decode kernel's worst relative error over rows, against float32 on the CPU.

    Rows end on both sides of page boundaries, their pages are out of order, and all that lies past their ends is NaN.
    The last two have scores in the hundreds, which differ by little enough for rounding them to show.
    """
    generator = torch.Generator().manual_seed(0)
    page = PAGE_SIZE[device.type]
    lengths = torch.tensor([1, page, page + 1, 6 * page - 3, page + 2, 3 * page])
    rows = len(lengths)
    pages_per_row = 6
    spec = shape.spec
    page_table = torch.randperm(rows * pages_per_row, generator=generator).view(rows, pages_per_row)
    unwritten = (torch.arange(pages_per_row * page) >= lengths[:, None] - 1).view(rows, pages_per_row, 1, page, 1)

    query = torch.randn(rows, shape.heads, shape.key_width, generator=generator) / (spec.scale * shape.key_width**0.5)
    offset = torch.zeros(rows)  # added to queries and keys, it gives the last two rows their large scores
    offset[-2:] = (_LARGE_SCORE / (spec.scale * shape.key_width)) ** 0.5
    query += offset[:, None, None]

    new = []  # the new token's key and value
    cache = []  # the cached keys and values
    for size, shift in ((shape.key_width, offset), (shape.value_width, 0 * offset)):
        new.append(torch.randn(rows, shape.key_heads, size, generator=generator) + shift.view(-1, 1, 1))
        by_row = torch.randn(rows, pages_per_row, shape.key_heads, page, size, generator=generator)
        by_row = by_row + shift.view(-1, 1, 1, 1, 1)
        pages = by_row.masked_fill(unwritten, torch.nan).flatten(0, 1)
        cache.append(pages[page_table.flatten().argsort()])

    def run(attend: paged.DecodeKernel, on: torch.device, precision: torch.dtype) -> Tensor:
        q, key, value, keys, values = (x.to(dtype).to(on, precision, copy=True) for x in (query, *new, *cache))
        batch = paged.PagedBatch(
            page_table=page_table.int().to(on),
            lengths=lengths.to(on),
            write_pages=page_table[torch.arange(rows), (lengths - 1) // page].to(on),
            write_offsets=((lengths - 1) % page).to(on),
        )
        return attend(q, (key, value), (keys, values), batch, shape.spec_on(on, window=2 * page + 5)).cpu()

    found = run(kernel, device, dtype)
    truth = run(paged.attend, torch.device("cpu"), torch.float32)
    return max(map(_distance, found, truth))


def flash_window_error(shape: LayerShape, batch: MicroBatch, dtype: torch.dtype, device: torch.device) -> float:
    """Return flash attention's worst relative error, in its output and gradients, under a short sliding window.

    A model's own window is longer than any probe, so this uses one that the batch's sequences exceed.
    """
    tree = PrefixTree.of([np.concatenate([sample.prompt_ids, sample.ids]) for sample in batch])
    generator = torch.Generator().manual_seed(0)

    def random_states(heads: int) -> Tensor:
        return torch.randn(1, heads, len(tree.ids), shape.key_width, generator=generator)

    inputs = [random_states(shape.heads), random_states(shape.key_heads), random_states(shape.key_heads)]  # q, k, v
    upstream = random_states(shape.heads)  # the output's gradient
    inputs[0] /= shape.spec.scale * shape.key_width**0.5

    def run(attention: FlashAttention | BlockwiseAttention, on: torch.device, precision: torch.dtype) -> list[Tensor]:
        query, key, value = (x.to(dtype).to(on, precision).requires_grad_() for x in inputs)
        with torch.enable_grad():
            output = attention.attend(query, key, value, shape.spec_on(on, _SHORT_WINDOW))
        gradients = torch.autograd.grad(output, (query, key, value), upstream.transpose(1, 2).to(on, precision))
        return [tensor.detach().cpu() for tensor in (output, *gradients)]

    truth = run(BlockwiseAttention(tree.branches), torch.device("cpu"), torch.float32)
    found = run(FlashAttention(tree.branches, device), device, dtype)
    return max(map(_distance, found, truth))


def _distance(a: Tensor, b: Tensor) -> float:
    """Return the error of `a` relative to `b`, or infinity in place of NaN."""
    return float(((a.float() - b.float()).norm() / b.float().norm()).nan_to_num(nan=torch.inf))


def _tokens(policy: PolicyModel, count: int, random: np.random.Generator) -> Ids:
    """Return `count` random token ids, or fewer if the model's context is short.

    The ids are low, because those are common tokens, which keep a real model's activations ordinary.
    """
    context = getattr(policy.config, "max_position_embeddings", None) or _LONGEST
    highest = min(policy.config.vocab_size, 1000)
    count = min(count, max(1, context // 2 - 2))
    return random.integers(highest // 3, highest, count, dtype=np.int32)


def _sample(group: int, prompt: Ids, ids: Ids) -> TrainingSample:
    everything = np.ones(len(ids), np.bool_)
    return TrainingSample(group=group, prompt_ids=prompt, ids=ids, loss_mask=everything)
