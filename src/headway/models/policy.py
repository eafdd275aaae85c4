"""A transformers model, run so that only the work a gradient needs is done."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headway.distributed.fsdp import Shards, local
from headway.distributed.process_group import ProcessGroup
from headway.errors import InputError
from headway.models import adapters, attention, devices
from headway.models.anatomy import blocks_of, encoder_blocks, encoder_parameters, language_model_of
from headway.models.attention import KeysValues, LayerCounter, Layout, State
from headway.models.head import Head
from headway.models.kernels import paged
from headway.models.kernels.cpu.attention import TreeAttention
from headway.models.kernels.cpu.native import Native
from headway.models.layouts import Memory, TreeLayout, TwoWay
from headway.models.prefix_tree import Branch, within
from headway.models.recurrence import Mixers
from headway.models.tokens import Context, Tokens, as_tree, picture_branches
from headway.models.vision import Vision
from headway.picture import shifted
from headway.protocol import LONG_PROMPT
from headway.types import MicroBatch, TrainingSample
from headway.utils.progress import tick


@dataclass(slots=True)
class FastPath:
    """The parts of the fast path that are in use. The load check turns each on, once it has seen it work."""

    head: Head | None = None  # computes the logits in chunks
    fused_lora: bool = False
    prefix_tree: bool = False
    flash_attention: bool = False
    fused_norms: bool = False
    cpu_attention: TreeAttention | None = None
    paged_cache: bool = False
    left_padding: bool = False  # whether, without the paged cache, contexts of different lengths may share a batch
    decode_kernel: paged.DecodeKernel = paged.attend
    native: Native | None = None  # the CPU's products for decoding
    merged_weights: bool = False
    siblings: list[list[nn.Module]] = field(default_factory=list)  # linear layers that read the same input
    cuda_graphs: bool = False


@dataclass(frozen=True, slots=True)
class Features:
    """What a pass gives for the wanted positions, one row for each."""

    hidden: Tensor  # [positions, width]: what the model's output layer is given
    head_input: Tensor  # the same, or the logits, [positions, vocabulary], if the model must compute those itself


@dataclass(frozen=True, slots=True)
class Prefilled:
    """The pass over a prompt by itself."""

    layers: list[KeysValues]  # each [1, key heads, prompt tokens, width]
    states: list[State]  # of a hybrid's recurrent layers, after its last token
    last: Features  # of its last token


class PolicyModel:
    """Runs a transformers model for learning and for sampling, with the parts of the fast path that are on.

    The model is always in eval mode: dropout would make two passes over the same tokens disagree.
    """

    def __init__(self, model: Any, adapter: Any, dtype: torch.dtype) -> None:
        """model: the transformers model, with any LoRA layers in place. adapter: its PeftModel, if it has one."""
        self.model = model.eval()
        self.adapter = adapter
        self.dtype = dtype
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.fast = FastPath()
        self._own_attention = self.config._attn_implementation
        self.activation_checkpointing = False
        self.prompts_apart = False  # whether a long prompt gets a pass of its own, which sampling may have made
        self.prefilled: dict[bytes, Prefilled] = {}  # with their graphs; stale once the weights change
        self.split_between: ProcessGroup | None = None  # for sequence parallelism
        self.vision: Vision | None = None  # the load check sets it, once it has seen the model read a picture
        self.why_no_vision = "the run had none when it began"  # completes "because"
        self.shards: Shards | None = None
        self._frozen: dict[str, Tensor] | None = None  # the reference model's weights; see `keep_reference`
        for module in model.modules():
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):  # it reads the ids back from the device
                module.warn_if_padding_and_no_attention_mask = lambda *_: None
        self.mixers = Mixers(blocks_of(model))
        in_encoder = encoder_blocks(model)
        for block in (*blocks_of(model), *in_encoder):
            block.forward = functools.partial(self._run_block, block.forward, block in in_encoder)
            for part in block.children():
                if next(part.parameters(), None) is not None:
                    part.register_forward_hook(_tick_both_ways)

    @property
    def width(self) -> int:
        """The width of the hidden states in `Features`."""
        layer = self.model.get_output_embeddings()
        return int(getattr(layer, "in_features", None) or self.config.vocab_size)

    def shard(self, ranks: ProcessGroup, dtype: torch.dtype, *, offload: bool) -> None:
        """Split the weights between the ranks, with FSDP."""
        assert ranks.device
        if any(parameter.requires_grad for parameter in encoder_parameters(self.model).values()):
            # Otherwise a rank with no picture has no gradient there, and FSDP reduces its first layer in another order.
            self.model.get_input_embeddings().register_forward_hook(lambda _, ids, output: output.requires_grad_())
        self.shards = Shards(self.model, blocks_of(self.model), ranks, dtype, offload=offload)
        self.device = ranks.device
        self.dtype = dtype
        self.trained = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def release(self) -> None:
        """Drop the whole weights that a sharded model has gathered."""
        if self.shards:
            self.shards.release()

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def use_tree_attention(self, on: bool) -> None:
        """Switch between headway's attention and the model's own. A vision tower always keeps its own."""
        self.fast.prefix_tree = on
        for text_config in (self.config, language_model_of(self.model).config):
            text_config._attn_implementation = attention.NAME if on else self._own_attention

    @contextlib.contextmanager
    def own_attention(self) -> Iterator[None]:
        """Use the model's own attention within the block."""
        before = self.fast.prefix_tree
        self.use_tree_attention(False)
        try:
            yield
        finally:
            self.use_tree_attention(before)

    def tokens(self, contexts: Sequence[Context]) -> list[Tokens]:
        """Return the inputs of sequences that are to share a pass. Raises InputError for a picture it cannot read."""
        if not any(context.pictures for context in contexts):
            return [Tokens(context.ids, np.arange(len(context.ids))) for context in contexts]
        if not self.vision:
            raise InputError(f"{self.model.name_or_path} cannot be given pictures, because {self.why_no_vision}.")
        return self.vision.tokens(contexts)

    def features(self, batch: MicroBatch) -> Features:
        """Run a micro-batch, and return the positions that predict its trained tokens, in order."""
        if not self.fast.prefix_tree:
            tokens, mask, index = self.padded(batch)
            with self.showing_pictures(tokens) as inputs:
                return self._forward(index, attention_mask=mask, **inputs)
        contexts = [_context(sample) for sample in batch]
        prompt = Context(batch[0].prompt_ids, batch[0].prompt_pictures)
        apart = self._prompt_has_own_pass(batch)
        if apart:  # as a sequence of its own, the prompt becomes the tree's first branch
            contexts.append(prompt)
        tree, row = as_tree(self.tokens(contexts))
        wanted = []
        for sample, path in zip(batch, tree.paths[: len(batch)], strict=True):
            predicting_completion = path[len(sample.prompt_ids) - 1 :][: len(sample.ids)]
            wanted.append(predicting_completion[sample.loss_mask])
        index = self.tensor(np.concatenate(wanted))
        if apart:
            known = self.prefilled.pop(batch[0].prompt_key, None) or self.prefill(prompt)
            hidden = self._after_prompt(known, row, tree.branches)[index - (len(prompt.ids) - 1)]
        elif self.split_between:
            hidden = self._split_between_ranks(row, tree.branches, self.split_between)[index]
        else:
            return self.run_branches(row, tree.branches, index)
        return Features(hidden, hidden)

    def padded(self, batch: MicroBatch) -> tuple[Tokens, Tensor, Tensor]:
        """Return the plain path's tokens and mask, [batch, time], and the flat indices that predict trained tokens.

        Every completion has its own copy of the prompt, and is padded on the right.
        """
        rows = self.tokens([_context(sample) for sample in batch])
        width = max(len(row.ids) for row in rows)
        tokens = Tokens.stacked([row.padded(0, width - len(row.ids)) for row in rows])
        mask = np.arange(width) < np.array([[len(row.ids)] for row in rows])
        wanted = []
        for number, sample in enumerate(batch):
            last_prompt_token = number * width + len(sample.prompt_ids) - 1
            wanted.append(last_prompt_token + np.flatnonzero(sample.loss_mask))
        return tokens, self.tensor(mask), self.tensor(np.concatenate(wanted))

    @contextlib.contextmanager
    def showing_pictures(self, tokens: Tokens) -> Iterator[dict[str, Tensor]]:
        """Yield the model's arguments for a batch of tokens. Its next pass in the block gets their pictures."""
        if not (self.vision and tokens.parts):
            yield {"input_ids": self.tensor(tokens.ids)}
            return
        inputs = {"input_ids": self.tensor(np.where(tokens.in_picture, self.vision.processor.token_id, tokens.ids))}
        if self.vision.has_grid_positions:
            inputs["position_ids"] = self.tensor(np.moveaxis(tokens.positions, -1, 0).copy())
        if self.vision.two_way_argument and not self.fast.prefix_tree:
            inputs[self.vision.two_way_argument] = self.tensor(tokens.in_picture)
        with self.vision.showing(tokens):
            yield inputs

    def prefill(self, prompt: Context) -> Prefilled:
        """Run a prompt by itself, and keep each layer's keys and values, or its state."""
        layers: list[KeysValues] = []

        def keep(_layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            layers.append((keys, values))
            return keys, values

        tree, row = as_tree(self.tokens([prompt]))
        end = len(prompt.ids) - 1
        memory = Memory(keys=keep, states_after={end: []})
        last = self.run_branches(row, tree.branches, self.tensor([end]), memory)
        return Prefilled(layers, memory.states_after[end], last)

    def run_branches(
        self, row: Tokens, branches: list[Branch], wanted: Tensor | slice, memory: Memory | None = None
    ) -> Features:
        """Run a row that holds these branches' tokens, and return the wanted ones."""
        two_way = None
        if self.vision and self.vision.two_way_argument and row.parts:
            two_way = TwoWay(picture_branches(row, branches), self.vision.two_way_in_full_layers)
        layout = TreeLayout(
            branches,
            self.device,
            memory or Memory(),
            two_way,
            use_flash=self.fast.flash_attention,
            kernels=self.fast.cpu_attention,
        )
        with self.showing_pictures(Tokens.stacked([row])) as inputs:
            positions = inputs["position_ids"] if "position_ids" in inputs else self.tensor(row.positions[None])
            return self.run(inputs["input_ids"], positions, layout, wanted)

    def run(self, ids: Tensor, positions: Tensor, layout: Layout, wanted: Tensor | slice) -> Features:
        """Run the fast path. ids: [batch, time]. positions: the same, or [3, batch, time]. `wanted` is a flat index."""
        layers = {attention.KEYWORD: LayerCounter(layout)}
        return self._forward(wanted, input_ids=ids, position_ids=positions, **layers)

    def logits(self, head_input: Tensor) -> Tensor:
        """Return float32 [positions, vocabulary], given a `Features.head_input`."""
        with self.autocast():
            return self._head.logits(head_input)

    def logprobs(
        self, features: Features, batch: MicroBatch, temperature: float, *, entropy_gradient: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probs of the batch's trained tokens and the entropies there, both float32 [trained tokens]."""
        targets = self.tensor(np.concatenate([sample.ids[sample.loss_mask] for sample in batch]))
        with self.autocast():
            return self._head.logprobs(features.head_input, targets, temperature, entropy_gradient=entropy_gradient)

    def tensor(self, integers: Any) -> Tensor:
        """Return the integers as an int64 tensor on the model's device."""
        return devices.upload(np.asarray(integers, dtype=np.int64), self.device)

    def keep_reference(self) -> None:
        """Copy the trained parameters as they are now. Matrices go in the precision in which they are multiplied."""
        embeddings = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        frozen = {}
        for name, parameter in self.trained.items():
            is_multiplied = parameter.ndim == 2 and id(parameter) not in embeddings
            dtype = self.dtype if is_multiplied else parameter.dtype
            frozen[name] = local(parameter).to(dtype, copy=True)
        self._frozen = frozen

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Run as the reference model: with the kept copy of what is trained, or else with the adapter switched off."""
        if self._frozen is None:
            with adapters.switched_off(self.model):
                yield
            return
        # FSDP holds on to its shards' memory, so there the values change places instead.
        current = {name: local(p).clone() if self.shards else p.data for name, p in self.trained.items()}
        try:
            self._set_weights(self._frozen)
            yield
        finally:
            self._set_weights(current)

    def _set_weights(self, weights: dict[str, Tensor]) -> None:
        self.release()
        for name, parameter in self.trained.items():
            if self.shards:
                local(parameter).copy_(weights[name])
            else:
                parameter.data = weights[name]

    @property
    def _head(self) -> Head:
        return self.fast.head or Head(nn.Identity(), self.config.vocab_size)

    def _prompt_has_own_pass(self, batch: MicroBatch) -> bool:
        """Return whether the whole batch shares one long prompt, which is to be run apart from its completions."""
        if not (self.prompts_apart and torch.is_grad_enabled()):
            return False
        return len(batch[0].prompt_ids) >= LONG_PROMPT and len({sample.prompt_key for sample in batch}) == 1

    def _after_prompt(self, known: Prefilled, row: Tokens, branches: list[Branch]) -> Tensor:
        """Return the hidden states from the prompt's last token on. The prompt, the first branch, has had its own pass.

        The arithmetic is the same whether or not the sampler kept that pass, so a replay gives the same bits.
        """
        start = len(branches[0].own)
        if len(branches) == 1:
            return known.last.hidden

        def with_prompt(layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            prompt_keys, prompt_values = known.layers[layer]
            return torch.cat([prompt_keys, keys], dim=2), torch.cat([prompt_values, values], dim=2)

        memory = Memory(keys=with_prompt, states_before={start - 1: known.states})
        rest = self.run_branches(row[start:], branches[1:], slice(None), memory)
        return torch.cat([known.last.hidden, rest.hidden])

    def _split_between_ranks(self, row: Tokens, branches: list[Branch], ranks: ProcessGroup) -> Tensor:
        """Return all the hidden states, of which each rank computes an equal stretch. Only keys and values travel."""
        if self.vision and self.vision.two_way_argument and row.parts:
            raise InputError(
                "Sequence parallelism cannot split this model's pictures, whose tokens attend both ways. "
                "Set memory.sequence_parallel = false."
            )
        size = len(row.ids)
        each = -(-size // ranks.size)  # rounded up
        padding = Branch(range(size, each * ranks.size), ())
        own = range(each * ranks.rank, each * (ranks.rank + 1))

        def from_all_ranks(_layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            return ranks.concatenate(keys, 2), ranks.concatenate(values, 2)

        own_tokens = row.padded(0, len(padding.own))[own]
        features = self.run_branches(
            own_tokens, within([*branches, padding], own), slice(None), Memory(keys=from_all_ranks)
        )
        return ranks.concatenate(features.hidden, 0)

    def _forward(self, wanted: Tensor | slice, **inputs: Any) -> Features:
        """Call the model, with a hook that catches the output layer's input and passes on only the wanted rows."""
        caught: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0].flatten(0, -2)[wanted])
            if self.fast.head:  # we compute the logits ourselves, so the layer gets no rows
                return caught[0][None, :0]
            return caught[0][None, :]

        with contextlib.ExitStack() as stack:
            layer = self.model.get_output_embeddings()
            if layer is not None:
                stack.enter_context(layer.register_forward_pre_hook(intercept))
            stack.enter_context(self.autocast())
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, -2)
        if not caught:  # the model has no output layer that we can reach
            caught = [logits[wanted]]
            logits = logits[wanted]
        return Features(caught[0], caught[0] if self.fast.head else logits)

    def _run_block(self, forward: Callable[..., Any], in_encoder: bool, *arguments: Any, **options: Any) -> Any:
        """A vision tower is always checkpointed: it has many patches for each token that the memory plan counts."""
        if not ((self.activation_checkpointing or in_encoder) and torch.is_grad_enabled()):
            return forward(*arguments, **options)
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)


def _context(sample: TrainingSample) -> Context:
    """Return the prompt and the completion, without the last token, which predicts nothing."""
    ids = np.concatenate([sample.prompt_ids, sample.ids[:-1]])
    return Context(ids, sample.prompt_pictures + shifted(sample.pictures, len(sample.prompt_ids)))


def _tick_both_ways(_module: nn.Module, _inputs: object, output: Any) -> None:
    """Report progress now, and again when the backward pass reaches this module."""
    tick()
    first = output[0] if isinstance(output, tuple) else output
    if isinstance(first, Tensor) and first.requires_grad:
        first.register_hook(lambda _: tick())
