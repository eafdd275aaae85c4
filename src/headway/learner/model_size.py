"""What one model needs of a device's memory, from its shape."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from headway.config.config import Config
from headway.models.policy import PolicyModel, blocks_of

_QUANTIZED_BYTES = 0.5625  # 4 bits, and a float32 scale for every 64


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSize:
    """All in bytes, apart from the two counts at the end. Activations are those of a Llama-like layer."""

    frozen: int
    trained: int  # in float32
    whole: int  # every weight in the compute precision
    merged: int  # the second copy that decoding may make
    trained_matrices: int  # in the compute precision, over all layers: the copy that autocast makes
    trained_head: int  # the output layer in float32, if it is trained
    in_flight: int  # what FSDP has gathered at one time: two layers, and all that is outside the layers
    cache_per_token: int
    layer_per_token: int  # activations that one layer keeps for the backward pass
    boundary_per_token: int  # what it keeps under activation checkpointing
    working_per_token: int  # what a layer needs only while it runs
    attention_per_key: int  # what flash attention's backward pass needs for each key that a branch attends to
    trained_layers: int
    vocabulary: int

    @classmethod
    def of(cls, policy: PolicyModel, config: Config) -> ModelSize:
        shape, blocks, size = policy.config, blocks_of(policy.model), policy.dtype.itemsize
        inside = {id(parameter) for parameter in blocks.parameters()}
        frozen, everything, in_layers, matrices, trained_matrices = 0.0, 0, 0, 0, 0
        for parameter in policy.model.parameters():
            count, is_matrix = parameter.numel(), parameter.ndim >= 2 and id(parameter) in inside
            if parameter.requires_grad:
                trained_matrices += count * is_matrix
            elif config.quantize and is_matrix:  # once loaded, two weights are packed in an element
                frozen += (count if parameter.is_meta else 2 * count) * _QUANTIZED_BYTES
            else:
                frozen += count * parameter.element_size()
            everything += count
            in_layers += count * (id(parameter) in inside)
            matrices += count * is_matrix

        width, heads = getattr(shape, "hidden_size", 1024), getattr(shape, "num_attention_heads", None) or 1
        head_width = getattr(shape, "head_dim", None) or width // heads
        queries, keys = heads * head_width, (getattr(shape, "num_key_value_heads", None) or heads) * head_width
        inner = getattr(shape, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * width
        head = policy.model.get_output_embeddings()
        head_size, head_trained = width * shape.vocab_size, head is not None and head.weight.requires_grad

        kept = size * (2 * queries + 2 * keys + 4 * inner)  # by attention, and by the gated MLP
        query_norms = any(name.endswith("q_norm") for name, _ in blocks.named_modules())
        if policy.adapter:  # each of the two norms keeps its input, and the layers after it keep its output
            kept += size * (4 * width + 7 * (config.lora.rank or 16) + (queries + keys) * query_norms)
        else:  # the residual stream is float32, and autocast rounds a norm's output again for each layer that reads it
            kept += 8 * width + size * (5 if size < 4 else 2) * width + (4 + size) * (queries + keys) * query_norms
        on_cpu = policy.device == torch.device("cpu")  # where even a frozen output layer is packed anew
        return cls(
            frozen=int(frozen),
            trained=4 * sum(parameter.numel() for parameter in policy.trained.values()),
            whole=size * everything,
            merged=size * (matrices - trained_matrices * bool(policy.adapter) + head_size * (head_trained or on_cpu)),
            trained_matrices=size * trained_matrices * (size < 4),
            trained_head=4 * head_size * head_trained,
            in_flight=size * (everything - in_layers + 2 * in_layers // max(1, len(blocks))),
            cache_per_token=2 * len(blocks) * keys * size,
            layer_per_token=kept,
            boundary_per_token=(size if policy.adapter else 4) * width,
            working_per_token=size * (3 * inner + 4 * width),
            attention_per_key=size * (2 * queries + 4 * keys),
            trained_layers=config.train_layers or len(blocks),
            vocabulary=shape.vocab_size,
        )

    def kept_per_token(self, checkpointing: bool) -> int:
        """Return what all the layers keep for the backward pass."""
        return self.trained_layers * (self.boundary_per_token if checkpointing else self.layer_per_token)
