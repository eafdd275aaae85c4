"""The features of the fast path: what each needs, and how it is turned on and off."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from headway.inference.builtin import weights
from headway.learner.load_check import probes
from headway.learner.load_check.reference import Reference
from headway.models import adapters, norms, rotary, swiglu
from headway.models.anatomy import LAYERS_WITH_ATTENTION, LAYERS_WITHOUT_ATTENTION, blocks_of
from headway.models.attention import UnsupportedError
from headway.models.head import Head
from headway.models.kernels import paged
from headway.models.kernels.cpu import native
from headway.models.kernels.cpu.learning import LearningKernels
from headway.models.kernels.cuda import flash
from headway.models.policy import PolicyModel
from headway.utils.text import summarize

_WORTH_BUILDING = 10_000_000  # parameters; below that, the CPU's kernels would never repay their seconds of compiling
_FAR_FROM_ZERO = 24  # GPT-2's logits lie around −100, where bfloat16 moves in steps of 0.5


class NotApplicableError(Exception):
    """The feature is not meant for this device or model, so nobody need be warned. The message completes "because"."""


class ArchitectureError(UnsupportedError):
    """The model's config rules the feature out. Every rank sees that alike, before any pass."""


@dataclass(slots=True)
class Subject:
    """A model that is being checked, with the reference that its results must match."""

    policy: PolicyModel
    reference: Reference
    layers: list[probes.LayerShape] = field(default_factory=list)  # known once prefix_tree is on


@dataclass(frozen=True, slots=True)
class Feature:
    """One part of the fast path. `needs` names another feature that must be on first."""

    switch_on: Callable[[Subject, ExitStack], None]  # closing the stack turns it off again
    needs: str | None = None
    decodes: bool = False  # whether it is tried by sampling, or else by a gradient


def _set(subject: Subject, undo: ExitStack, **parts: Any) -> None:
    """Set these fields of the model's fast path until `undo` is closed."""
    for name, value in parts.items():
        undo.callback(setattr, subject.policy.fast, name, getattr(subject.policy.fast, name))
        setattr(subject.policy.fast, name, value)


def _require_gpu(policy: PolicyModel, capability: int = 0) -> None:
    if policy.device.type != "cuda":
        raise NotApplicableError("it is for GPUs")
    if torch.cuda.get_device_capability(policy.device)[0] < capability:
        raise NotApplicableError(f"it needs a GPU of compute capability {capability}.0 or later")


def _require_within(what: str, error: float, allowed: float) -> None:
    if not error <= allowed:
        raise UnsupportedError(f"{what} is off by {error:.1%}, where {allowed:.1%} is allowed")


def _chunked_logits(subject: Subject, undo: ExitStack) -> None:
    policy = subject.policy
    layer = policy.model.get_output_embeddings()
    if layer is None:
        raise UnsupportedError("the model has no output layer that can be run by itself")
    head = Head.of(layer, policy.config)
    coarse = policy.dtype != torch.float32 and subject.reference.mean_logit > _FAR_FROM_ZERO
    if coarse and not policy.shards:
        head = head.centred()
    _set(subject, undo, head=head)


def _fused_lora(subject: Subject, undo: ExitStack) -> None:
    if not adapters.plain_layers(subject.policy.model):
        raise NotApplicableError("there is no plain LoRA")
    adapters.fuse(subject.policy.model, undo)
    _set(subject, undo, fused_lora=True)


def _prefix_tree(subject: Subject, undo: ExitStack) -> None:
    policy = subject.policy
    windows = _windows(policy.config, len(blocks_of(policy.model)))
    undo.callback(policy.use_tree_attention, False)
    policy.use_tree_attention(True)
    recorder = probes.Recorder(policy)
    subject.layers = recorder.attention
    if recorder.mixers < len(policy.mixers):
        raise UnsupportedError("the model does not pass keyword arguments down to its recurrent layers")
    if not subject.layers or len(subject.layers) < len(windows):
        raise UnsupportedError("not all the model's layers use transformers' attention interface")
    if any(windows) and [layer.spec.window for layer in subject.layers] != windows:
        raise UnsupportedError("the model applies its sliding window through a mask alone")
    allowed_leak = 1e-4 if policy.dtype == torch.float32 else 0.02
    if probes.leak_between_completions(policy, subject.reference.batch) > allowed_leak:
        raise UnsupportedError("some of the model's layers carry state from one reply into the next")


def _windows(config: Any, layers: int) -> list[int | None]:
    """Return each attention layer's window, or raise for what a short input would never show."""
    kinds = getattr(config, "layer_types", None)
    if others := set(kinds or ()) - {*LAYERS_WITH_ATTENTION, *LAYERS_WITHOUT_ATTENTION}:
        raise ArchitectureError(f"the model has layers of the kind {', '.join(sorted(others))}")
    if getattr(config, "attention_chunk_size", None):
        raise ArchitectureError("the model attends in chunks")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise ArchitectureError("the model's rotary embedding changes with the longest sequence in a batch")
    window = getattr(config, "sliding_window", None) or None
    if not kinds:
        return [window] * layers
    return [window if kind == "sliding_attention" else None for kind in kinds if kind in LAYERS_WITH_ATTENTION]


def _flash_attention(subject: Subject, undo: ExitStack) -> None:
    policy = subject.policy
    _require_gpu(policy, capability=8)
    obstacles = {
        shape: flash.obstacle(policy.dtype, shape.key_width, shape.value_width, shape.spec) for shape in subject.layers
    }
    if all(obstacles.values()):
        raise NotApplicableError(obstacles[subject.layers[0]])
    for shape, obstacle in obstacles.items():
        if shape.spec.window and not obstacle:
            error = probes.flash_window_error(shape, subject.reference.batch, policy.dtype, policy.device)
            _require_within("its attention in a window", error, 4 * torch.finfo(policy.dtype).eps)
    _set(subject, undo, flash_attention=True)


def _fused_norms(subject: Subject, undo: ExitStack) -> None:
    if not norms.fuse(subject.policy.model, undo):
        raise NotApplicableError("the model has no RMS norm of the usual kind")
    _set(subject, undo, fused_norms=True)


def _cpu_kernels(subject: Subject, undo: ExitStack) -> None:
    policy = subject.policy
    suits_the_cpu = policy.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not suits_the_cpu or policy.dtype == torch.float16 or policy.shards:
        raise NotApplicableError("it is for float32 or bfloat16 on a CPU with AVX2 or AVX-512, without sharding")
    _require_worth_building(policy)
    kernels = LearningKernels(policy.dtype)
    torch_has_amx = policy.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    if not torch_has_amx:  # ours attends in float32, which AMX cannot multiply
        _set(subject, undo, cpu_attention=kernels.attention)
    swiglu.fuse(policy.model, undo, kernels.rowwise)
    rotary.fuse(policy.model, undo, kernels.rowwise)
    if policy.fast.fused_norms:
        norms.fuse(policy.model, undo, kernels.rowwise)
    if policy.fast.fused_lora:
        adapters.fuse(policy.model, undo, kernels.products.matmul)
    if policy.fast.head:
        _set(subject, undo, head=policy.fast.head.with_kernels(kernels))


def _require_worth_building(policy: PolicyModel) -> None:
    if policy.model.num_parameters() < _WORTH_BUILDING:
        raise NotApplicableError("the model is too small to repay building it")


def _paged_cache(subject: Subject, undo: ExitStack) -> None:
    _set(subject, undo, paged_cache=True)


def _left_padding(subject: Subject, undo: ExitStack) -> None:
    if subject.policy.fast.paged_cache:
        raise NotApplicableError("paged_cache needs no padding")
    _set(subject, undo, left_padding=True)


def _decode_kernel(subject: Subject, undo: ExitStack) -> None:
    policy = subject.policy
    kernel = _triton_kernel() if policy.device.type == "cuda" else _c_kernel(subject, undo)
    for shape in set(subject.layers):
        error = probes.kernel_error(kernel, shape, policy.dtype, policy.device)
        _require_within("its attention", error, max(1e-3, 2 * torch.finfo(policy.dtype).eps))
    _set(subject, undo, decode_kernel=kernel)


def _triton_kernel() -> paged.DecodeKernel:
    try:
        return importlib.import_module("headway.models.kernels.cuda.paged_attention").attend  # type: ignore[no-any-return]
    except ImportError as error:
        raise UnsupportedError(f"Triton cannot be imported ({summarize(error)})") from None


def _c_kernel(subject: Subject, undo: ExitStack) -> paged.DecodeKernel:
    policy = subject.policy
    layer = subject.layers[0]
    if policy.dtype == torch.float16:
        raise NotApplicableError("on a CPU it needs float32 or bfloat16")
    _require_worth_building(policy)
    kernels = native.build(native.Target(policy.dtype, layer.key_width, layer.heads // layer.key_heads))
    _set(subject, undo, native=kernels)
    return kernels.attend


def _merged_weights(subject: Subject, undo: ExitStack) -> None:
    _set(subject, undo, merged_weights=True)


def _fused_projections(subject: Subject, undo: ExitStack) -> None:
    policy = subject.policy

    @torch.no_grad()
    def run_probe() -> object:
        return policy.features(subject.reference.batch[2:3])

    siblings = weights.find_siblings(policy.model, run_probe)
    if not siblings:
        raise NotApplicableError("no two linear layers read the same input")
    _set(subject, undo, siblings=siblings)


def _cuda_graphs(subject: Subject, undo: ExitStack) -> None:
    _require_gpu(subject.policy)
    _set(subject, undo, cuda_graphs=True)


# In the order in which they are tried. Each is tried with all that passed before it still on.
FEATURES = {
    "chunked_logits": Feature(_chunked_logits),
    "fused_lora": Feature(_fused_lora),
    "prefix_tree": Feature(_prefix_tree),
    "flash_attention": Feature(_flash_attention, needs="prefix_tree"),
    "fused_norms": Feature(_fused_norms, needs="prefix_tree"),
    "cpu_kernels": Feature(_cpu_kernels, needs="prefix_tree"),
    "paged_cache": Feature(_paged_cache, needs="prefix_tree", decodes=True),
    "left_padding": Feature(_left_padding, decodes=True),
    "decode_kernel": Feature(_decode_kernel, needs="paged_cache", decodes=True),
    "merged_weights": Feature(_merged_weights, decodes=True),
    "fused_projections": Feature(_fused_projections, needs="merged_weights", decodes=True),
    "cuda_graphs": Feature(_cuda_graphs, needs="decode_kernel", decodes=True),
}
