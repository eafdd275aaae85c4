"""The load-time check: the fast path is used only where it is seen to equal the plain one."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.core.errors import summarize
from headway.core.protocol import Batch, Item, Limits, Query, Sample
from headway.core.tables import Sampling
from headway.core.types import Ids
from headway.inference.builtin import merged, session
from headway.models import attention, norms
from headway.models.attention import UnsupportedError
from headway.models.devices import is_out_of_memory
from headway.models.head import Head
from headway.models.kernels.cpu.native import Native, Target
from headway.models.layouts import Pieces
from headway.models.policy import PolicyModel, blocks_of
from headway.runtime import programs, waiting

_SHAPES = ((7, (4, 2)), (3, (1, 5)))  # prompt length, reply lengths
_WORTH_BUILDING = 10_000_000  # parameters; below that, the kernels would never repay their second of compiling
_BUILD_SECONDS = 60.0
_FAR_FROM_ZERO = 24  # GPT-2's logits lie around −100, where bfloat16 moves in steps of 0.5


@torch.no_grad()
def enable(network: PolicyModel, *, wanted: bool, decodes: bool, merge: bool, centre: bool) -> list[str]:
    """Turn on as much of the fast path as this model allows, and return a notice for each part left off."""
    notices, batch = [], _tiny_batch(network.config.vocab_size)
    truth = _own_logits(network, batch)
    if (layer := network.model.get_output_embeddings()) is not None:
        network.head = Head.of(layer, network.config)
    if _objection(lambda: _compare(network, batch, truth)) or network.head is None:
        network.head = None
        notices.append(
            "This model computes its logits in its own way, so they are not chunked, which takes more memory."
        )
    if wanted:
        plain = network.model.config._attn_implementation
        if reason := _objection(lambda: _try_sharing(network, batch, truth, merge)):
            network.shared, network.siblings, network.model.config._attn_implementation = False, [], plain
            notices.append(f"Using the plain path, which is slower, because {reason}.")
    on_cpu = network.device.type == "cpu" and network.dtype != torch.float16
    worth_it = decodes and network.shared and on_cpu and network.model.num_parameters() >= _WORTH_BUILDING
    if worth_it and (reason := _objection(lambda: _try_native(network, batch, merge))):
        network.native = None
        notices.append(f"Decoding with torch's kernels, which are slower on a CPU, because {reason}.")
    if centre and network.head and network.dtype != torch.float32 and truth.mean(-1).abs().mean() > _FAR_FROM_ZERO:
        network.head = network.head.centred()
    return notices


def _objection(check: Any) -> str | None:
    try:
        check()
    except UnsupportedError as error:
        return str(error)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"the shared-prompt check failed ({summarize(error)})"
    return None


def _try_sharing(network: PolicyModel, batch: Batch, truth: Tensor, merge: bool) -> None:
    windows = _read_config(network.config, len(blocks_of(network.model)))
    network.shared, network.model.config._attn_implementation = True, attention.NAME
    layout, ids = Pieces([2]), network.tensor([batch[0].prompt_ids[:2]])
    network.run(ids, network.tensor([[0, 1]]), layout, slice(None))
    if len(layout.rules) < len(windows):
        raise UnsupportedError("not all its layers use transformers' attention interface")
    if any(windows) and [rule.window for rule in layout.rules] != windows:
        raise UnsupportedError("it applies its sliding window through a mask alone")
    norms.fuse(network.model)
    _compare(network, batch, truth)

    # Rounding could hide a small leak from the comparison, but not from the same pass with one reply changed.
    other = [replace(batch[0], ids=batch[0].ids[::-1].copy()), *batch[1:]]
    before, after = (network.features(items).hidden[len(batch[0].ids) :] for items in (batch, other))
    if _distance(before, after) > (1e-4 if network.dtype == torch.float32 else 0.02):
        raise UnsupportedError("some of its layers carry state from one reply into the next")
    network.siblings = merged.find_siblings(network.model, lambda: network.features(batch[:1]))
    if _objection(lambda: _compare_sampler(network, batch, merge)):  # a model may need their outputs to lie apart
        network.siblings = []
        _compare_sampler(network, batch, merge)


def _try_native(network: PolicyModel, batch: Batch, merge: bool) -> None:
    config, heads = network.config, network.config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    if width % 16:
        raise UnsupportedError(f"headway's own need a head width that is a multiple of 16, not {width}")
    target = Target(network.dtype, width, heads // (getattr(config, "num_key_value_heads", None) or heads))
    with tempfile.TemporaryDirectory() as folder:  # no cache, which another machine with another CPU might read
        library = Path(folder) / "decoding.so"
        try:
            for command in target.commands(library):
                code, output = waiting.run(programs.run(command, what="the decoding kernels", seconds=_BUILD_SECONDS))
                if code:
                    raise OSError(output.strip().partition("\n")[0])
            network.native = Native(target, library)
        except (OSError, waiting.OverdueError) as error:
            raise UnsupportedError(f"gcc did not build headway's own ({summarize(error)})") from None
    _compare_sampler(network, batch, merge)


def _read_config(config: Any, layers: int) -> list[int | None]:
    """Return each layer's window, or raise for what a tiny input would never show."""
    kinds = getattr(config, "layer_types", None)
    if others := set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has layers of the kind {', '.join(sorted(others))}")
    if getattr(config, "attention_chunk_size", None):
        raise UnsupportedError("it attends in chunks")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise UnsupportedError("its rotary embedding changes with the longest sequence in a batch")
    window = getattr(config, "sliding_window", None) or None
    return [window if kind == "sliding_attention" else None for kind in kinds] if kinds else [window] * layers


def _compare(network: PolicyModel, batch: Batch, truth: Tensor) -> None:
    logits = network.logits(network.features(batch))
    gap = _distance(logits - logits.mean(-1, keepdim=True), truth - truth.mean(-1, keepdim=True))
    if gap > (1e-3 if network.dtype == torch.float32 else 0.15):
        raise UnsupportedError(f"its logits differ by {gap:.1%} when prompts are shared")


def _compare_sampler(network: PolicyModel, batch: Batch, merge: bool) -> None:
    queries = [Query(prompt_ids=item.prompt_ids, seeds=[1, 2]) for item in batch[::2]]
    limits = Limits(micro_batch_tokens=64, sampling_rows=4, activation_checkpointing=False, merge=merge)
    request = Sample(queries=queries, sampling=Sampling(max_new_tokens=4), eos_ids=frozenset(), limits=limits)
    groups = session.sample(network, request, decode=str)
    items = [
        replace(_item(number, query.prompt_ids, reply.ids), sampler_logprobs=reply.logprobs)
        for number, (query, replies) in enumerate(zip(queries, groups, strict=True))
        for reply in replies
    ]
    learned, _ = network.logprobs(network.features(items), items, temperature=1.0)
    gap = float(np.abs(learned.cpu().numpy() - np.concatenate([item.sampler_logprobs for item in items])).mean())
    if gap > (1e-3 if network.dtype == torch.float32 else 0.3):
        raise UnsupportedError(f"its log-probs differ by {gap:.3f} when decoded against a shared prompt")


def _own_logits(network: PolicyModel, batch: Batch) -> Tensor:
    """Return the logits that predict the replies, from the model run in the ordinary way on each by itself."""
    rows = []
    for item in batch:
        ids = network.tensor(np.concatenate([item.prompt_ids, item.ids[:-1]]))[None]
        with network.autocast():
            logits = network.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        rows.append(logits[0, len(item.prompt_ids) - 1 :].float())
    return torch.cat(rows)


def _distance(a: Tensor, b: Tensor) -> float:
    return float(((a - b).float().norm() / b.float().norm()).nan_to_num(nan=torch.inf))


def _tiny_batch(vocabulary: int) -> Batch:
    random, batch = np.random.default_rng(0), []

    def tokens(count: int) -> Ids:  # low ids are common tokens, which keep a real model's activations ordinary
        return random.integers(min(vocabulary, 1000) // 3, min(vocabulary, 1000), count, dtype=np.int32)

    for group, (length, replies) in enumerate(_SHAPES):
        prompt = tokens(length)
        batch += [_item(group, prompt, tokens(count)) for count in replies]
    return batch


def _item(group: int, prompt: Ids, ids: Ids) -> Item:
    everything = np.ones(len(ids), np.bool_)
    return Item(group=group, prompt_ids=prompt, ids=ids, trained=everything, sampler_logprobs=np.zeros(len(ids)))
