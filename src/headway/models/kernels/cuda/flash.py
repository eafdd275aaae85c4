"""Attention over a whole prefix tree in one call of the flash kernel that ships in torch.

To that kernel each branch is a sequence: its own tokens are the queries, and its past and itself are the keys. The
causal mask is aligned to the lower right, which is just what a branch needs.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.models.attention import AttentionSpec
from headway.models.devices import upload
from headway.models.prefix_tree import Branch


def obstacle(dtype: torch.dtype, key_width: int, value_width: int, spec: AttentionSpec) -> str | None:
    """Return why the kernel cannot serve such a layer, or None if it can."""
    if dtype not in (torch.bfloat16, torch.float16):
        return "it needs half precision"
    if spec.softcap:
        return "it has no soft cap on scores"
    if key_width != value_width or key_width % 8 or key_width > 256:
        return "it needs keys and values of one width, a multiple of 8 up to 256"
    return None


class FlashAttention:
    """Causal attention for the branches of one row, by the flash kernel. Its indices serve every layer."""

    def __init__(self, branches: list[Branch], device: torch.device) -> None:
        keys = [branch.keys() for branch in branches]
        query_lengths = [len(branch.own) for branch in branches]
        key_lengths = [len(own) for own in keys]
        self.key_index = upload(np.concatenate(keys), device)
        self.sequences = (  # where each branch's queries and keys start, and the most of each in one branch
            upload(np.cumsum([0, *query_lengths], dtype=np.int32), device),
            upload(np.cumsum([0, *key_lengths], dtype=np.int32), device),
            max(2, *query_lengths),  # at 1 the kernel takes a short cut for decoding, which reshapes its outputs
            max(key_lengths),
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Map [1, heads, time, width] inputs to [1, time, heads, width]."""
        q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        inputs = q.contiguous(), k.contiguous(), v.contiguous(), spec.sinks
        output: Tensor = _TreeAttention.apply(*inputs, self, spec)  # type: ignore[no-untyped-call]
        return output[None]


class _TreeAttention(torch.autograd.Function):
    """The flash kernel with its backward pass, on tensors of [time, heads, width].

    Each branch gets its own copy of the prompt's keys. They are gathered again for the gradient, and not kept.

    A sink only adds to the softmax's denominator. The backward kernel reads that from the log-sum-exp, so with the sink
    in there and in the output, it gives the right gradients unchanged.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tree: FlashAttention,
        spec: AttentionSpec,
    ) -> Any:
        ctx.tree = tree
        ctx.options = {"scale": spec.scale}
        if spec.window:
            ctx.options |= {"window_size_left": spec.window - 1, "window_size_right": 0}
        keys, values = key.index_select(0, tree.key_index), value.index_select(0, tree.key_index)
        dropout = 0.0
        causal = True
        debug = False
        output, logsumexp, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, keys, values, *tree.sequences, dropout, causal, debug, **ctx.options
        )
        if sinks is not None:
            with_sinks = torch.logaddexp(logsumexp, sinks.float()[:, None])  # [heads, time]
            output = (output * (logsumexp - with_sinks).exp().T[:, :, None]).to(output.dtype).contiguous()
            logsumexp = with_sinks
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp, rng_state, unused)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp, rng_state, unused = ctx.saved_tensors
        index = ctx.tree.key_index
        dropout = 0.0
        causal = True
        tensors = grad_output.contiguous(), query, key.index_select(0, index), value.index_select(0, index), output
        grad_query, *gathered = torch.ops.aten._flash_attention_backward(
            *tensors, logsumexp, *ctx.tree.sequences, dropout, causal, rng_state, unused, **ctx.options
        )
        grad_key, grad_value = (
            torch.zeros_like(key, dtype=torch.float32).index_add_(0, index, copies.float()).to(key.dtype)
            for copies in gathered
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks.float()[:, None] - logsumexp).exp()
            grad_sinks = -(sink_weights * (grad_output.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
        return grad_query, grad_key, grad_value, grad_sinks, None, None
