"""Choose smaller batch limits after an out-of-memory error."""

from __future__ import annotations

from dataclasses import fields, replace

from headway.learner import packing
from headway.protocol import ComputeLogprobs, Limits, Sample, SampleTurns, Update

Divisible = Sample | SampleTurns | ComputeLogprobs | Update  # requests whose work can be cut into smaller batches
SMALLER = 'Use LoRA, quantize = "4bit", train_layers, a smaller model or a larger device; `headway check` gives a plan.'
_FEW_ROWS = 8


def lower(limits: Limits, request: Divisible, *, shared: bool, boldly: bool) -> Limits | None:
    """Return limits under which the request needs less memory, or None if they cannot be lowered further.

    `boldly` takes bigger steps, for when each try costs a restart.
    """
    if isinstance(request, Sample | SampleTurns):
        smaller = _lower_for_sampling(limits, request, boldly)
    else:
        smaller = _lower_for_learning(limits, request, shared, boldly)
    if smaller:
        return replace(smaller, kept_tokens=0)
    if limits.kept_tokens:
        return replace(limits, kept_tokens=0)
    return None


def tightest(each: list[Limits]) -> Limits:
    """Return limits that suit every rank. One may have less room than the rest, as beside a reward model."""
    least = {field.name: min(getattr(limits, field.name) for limits in each) for field in fields(Limits)}
    least["activation_checkpointing"] = any(limits.activation_checkpointing for limits in each)
    return Limits(**least)


def _lower_for_sampling(limits: Limits, request: Sample | SampleTurns, boldly: bool) -> Limits | None:
    """Sample fewer rows from a smaller KV cache, and at some point give up the merged copy of the weights."""
    divisor = 4 if boldly else 2
    longest = _longest(request)
    rows = limits.sampling_rows
    if isinstance(request, Sample):
        rows = min(rows, len(request.generations))
    elif request.batch_size:
        rows = min(rows, request.batch_size)
    if limits.merge and (boldly or rows <= _FEW_ROWS):
        limits = replace(limits, merge=False)
        divisor = 2
    elif rows == 1 and limits.cache_tokens <= longest:
        return None
    cache_in_use = min(limits.cache_tokens, rows * longest)
    return replace(limits, sampling_rows=max(1, rows // divisor), cache_tokens=max(longest, cache_in_use // divisor))


def _lower_for_learning(limits: Limits, request: ComputeLogprobs | Update, shared: bool, boldly: bool) -> Limits | None:
    """Give up `reduce_once` first. Then make micro-batches smaller, and turn on activation checkpointing."""
    if isinstance(request, Update) and limits.reduce_once:
        return replace(limits, reduce_once=False)
    can_checkpoint = isinstance(request, Update) and not limits.activation_checkpointing
    longest = _longest(request)
    sizes = [packing.size(batch, shared=shared) for batch in request.batches if len(batch) > 1]
    if not sizes or max(sizes) <= longest:  # smaller micro-batches would not help
        return replace(limits, activation_checkpointing=True) if can_checkpoint else None
    divisor = 4 if boldly else 2
    tokens = max(sizes) // divisor
    if can_checkpoint and (boldly or tokens < 2 * longest):
        limits = replace(limits, activation_checkpointing=True)
    return replace(limits, micro_batch_tokens=max(tokens, 1))


def what_would_fit(request: Divisible, estimate: int) -> str:
    """Return advice for when the lowest limits have failed. `estimate` is the planner's longest sequence that fits."""
    longest = _longest(request)
    fits = estimate if 0 < estimate < longest else longest // 2
    return (
        f"Even one sequence of {longest} tokens does not fit, with every saving on. Try about {fits} tokens for "
        f"max_prompt_tokens and sampling.max_new_tokens together. {SMALLER}"
    )


def _longest(request: Divisible) -> int:
    if isinstance(request, Sample | SampleTurns):
        return request.longest
    lengths = [len(sample.prompt_ids) + len(sample.ids) for batch in request.batches for sample in batch]
    return max(lengths, default=1)
