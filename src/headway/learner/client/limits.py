"""Choose smaller batch limits after an out-of-memory error."""

from __future__ import annotations

from dataclasses import fields, replace

from headway.learner import packing
from headway.protocol import ComputeLogprobs, Limits, Sample, SampleTurns, Update

Divisible = Sample | SampleTurns | ComputeLogprobs | Update
SMALLER = 'Use LoRA, quantize = "4bit", train_layers, a smaller model or a larger device; `headway check` gives a plan.'
_FEW_ROWS = 8


def lower(limits: Limits, request: Divisible, *, shared: bool, boldly: bool) -> Limits | None:
    """Return limits under which the request needs less, or None at the bottom. Be bold if each try costs a restart."""
    smaller = _cut_finer(limits, request, shared, boldly)
    return replace(smaller or limits, kept_tokens=0) if smaller or limits.kept_tokens else None


def tightest(each: list[Limits]) -> Limits:
    """Return limits that suit every rank. One may have less room than the rest, as beside a reward model."""
    least = {field.name: min(getattr(limits, field.name) for limits in each) for field in fields(Limits)}
    return Limits(**least | {"activation_checkpointing": any(limits.activation_checkpointing for limits in each)})


def _cut_finer(limits: Limits, request: Divisible, shared: bool, boldly: bool) -> Limits | None:
    divisor = 4 if boldly else 2
    if isinstance(request, Sample | SampleTurns):
        rows, longest = limits.sampling_rows, _longest(request)
        if isinstance(request, Sample):
            rows = min(rows, len(request.generations))
        if limits.merge and (boldly or rows <= _FEW_ROWS):
            limits, divisor = replace(limits, merge=False), 2
        elif rows == 1 and limits.cache_tokens <= longest:
            return None
        cache_tokens = max(longest, min(limits.cache_tokens, rows * longest) // divisor)
        return replace(limits, sampling_rows=max(1, rows // divisor), cache_tokens=cache_tokens)

    if isinstance(request, Update) and limits.reduce_once:
        return replace(limits, reduce_once=False)
    can_checkpoint = isinstance(request, Update) and not limits.activation_checkpointing
    sizes = [packing.size(batch, shared=shared) for batch in request.batches if len(batch) > 1]
    if not sizes or max(sizes) <= _longest(request):
        return replace(limits, activation_checkpointing=True) if can_checkpoint else None
    tokens = max(sizes) // divisor
    checkpointing = limits.activation_checkpointing or (can_checkpoint and (boldly or tokens < 2 * _longest(request)))
    return replace(limits, micro_batch_tokens=max(tokens, 1), activation_checkpointing=checkpointing)


def what_would_fit(request: Divisible, estimate: int) -> str:
    longest = _longest(request)
    fits = estimate if 0 < estimate < longest else longest // 2
    return (
        f"Even one sequence of {longest} tokens does not fit, with every saving on. Try about {fits} tokens for "
        f"max_prompt_tokens and sampling.max_new_tokens together. {SMALLER}"
    )


def _longest(request: Divisible) -> int:
    if isinstance(request, Sample | SampleTurns):
        return request.longest
    return (
        max(len(sample.prompt_ids) + len(sample.ids) for batch in request.batches for sample in batch)
        if any(request.batches)
        else 1
    )
