"""A transformers model, run so that only the work a gradient needs is done."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headway.core.progress import tick
from headway.core.protocol import LONG_PROMPT, Batch
from headway.core.types import Ids
from headway.distributed.fsdp import Shards, local
from headway.distributed.process_group import ProcessGroup
from headway.models import adapters, attention
from headway.models.attention import Layout, Pair
from headway.models.head import Head
from headway.models.kernels.cpu.native import Native
from headway.models.layouts import Packed, Pieces, Split
from headway.models.prefix_tree import PrefixTree


@dataclass(frozen=True, slots=True)
class Features:
    """One row for each wanted position."""

    hidden: Tensor  # what the model's output layer is given
    head_input: Tensor  # the same, unless the model must compute its own logits: then those


@dataclass(frozen=True, slots=True)
class Prefilled:
    """The pass over a prompt by itself."""

    layers: list[Pair]
    last: Features


class PolicyModel:
    """Always in eval mode: dropout would make two passes over the same tokens disagree."""

    def __init__(self, model: Any, adapter: Any, dtype: torch.dtype) -> None:
        """model: the transformers model, with any LoRA layers in place. adapter: its PeftModel, if it has one."""
        self.model, self.adapter, self.dtype = model.eval(), adapter, dtype
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.shared = False  # these four are set by the load-time check
        self.head: Head | None = None
        self.siblings: list[list[nn.Module]] = []  # linear layers that read the same input
        self.native: Native | None = None
        self.activation_checkpointing = False
        self.prompts_apart = False  # whether a long prompt gets a pass of its own, which sampling may have made
        self.prefilled: dict[bytes, Prefilled] = {}  # with their graphs; stale once the weights change
        self.split_between: ProcessGroup | None = None  # for sequence parallelism
        self.shards: Shards | None = None
        self._frozen: dict[str, Tensor] | None = None
        for block in blocks_of(model):
            block.forward = functools.partial(self._run_block, block.forward)
            for part in block.children():
                if next(part.parameters(), None) is not None:
                    part.register_forward_hook(_tick_both_ways)

    @property
    def width(self) -> int:
        """Of the hidden states in `Features`."""
        layer = self.model.get_output_embeddings()
        return int(getattr(layer, "in_features", None) or self.config.vocab_size)

    def shard(self, ranks: ProcessGroup, dtype: torch.dtype, *, offload: bool) -> None:
        assert ranks.device
        self.shards = Shards(self.model, blocks_of(self.model), ranks, dtype, offload=offload)
        self.device, self.dtype = ranks.device, dtype
        self.trained = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def release(self) -> None:
        if self.shards:
            self.shards.release()

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def features(self, batch: Batch) -> Features:
        """Run a micro-batch, and return the positions that predict its trained tokens, in order."""
        if not self.shared:
            return self._plain_features(batch)
        sequences, prompt = [np.concatenate([x.prompt_ids, x.ids[:-1]]) for x in batch], batch[0].prompt_ids
        apart = self.prompts_apart and torch.is_grad_enabled() and len(prompt) >= LONG_PROMPT
        apart = apart and all(np.array_equal(item.prompt_ids, prompt) for item in batch)
        forest = PrefixTree.of(sequences + [prompt] * apart)
        wanted = [
            path[len(item.prompt_ids) - 1 :][: len(item.ids)][item.trained]
            for item, path in zip(batch, forest.paths, strict=False)
        ]
        row, places, index = map(self.tensor, (forest.ids, forest.positions, np.concatenate(wanted)))
        if apart:  # the arithmetic is the same whether or not the pass was kept, so a replay gives the same bits
            start, known = len(prompt), self.prefilled.pop(prompt.tobytes(), None) or self.prefill(prompt)
            hidden = known.last.hidden
            if len(row) > start:
                rest = self.run(row[None, start:], places[None, start:], Packed(forest, known.layers), slice(None))
                hidden = torch.cat([hidden, rest.hidden])
            hidden = hidden[index - (start - 1)]
            return Features(hidden, hidden)
        if not (ranks := self.split_between):
            return self.run(row[None], places[None], Packed(forest), index)
        padding = -len(row) % ranks.size
        row, places = (
            nn.functional.pad(tensor, (0, padding)).chunk(ranks.size)[ranks.rank] for tensor in (row, places)
        )
        own = self.run(row[None], places[None], Split(forest, ranks), slice(None))
        hidden = ranks.concatenate(own.hidden, 0)[index]
        return Features(hidden, hidden)

    def prefill(self, prompt: Ids) -> Prefilled:
        layers: list[Pair] = []

        def keep(_layer: int, _piece: int, keys: Tensor, values: Tensor) -> Pair:
            layers.append((keys, values))
            return keys, values

        ids, positions = self.tensor([prompt]), self.tensor([range(len(prompt))])
        return Prefilled(layers, self.run(ids, positions, Pieces([len(prompt)], keep), positions[0, -1:]))

    def run(self, ids: Tensor, positions: Tensor, layout: Layout, wanted: Tensor | slice) -> Features:
        """Run the fast path. `wanted` indexes the flattened tokens."""
        return self._forward(wanted, input_ids=ids, position_ids=positions, **{attention.KEYWORD: layout})

    def logits(self, features: Features) -> Tensor:
        with self.autocast():
            return self._head.logits(features.head_input)

    def logprobs(
        self, features: Features, batch: Batch, temperature: float, *, entropy_gradient: bool = False
    ) -> tuple[Tensor, Tensor]:
        targets = self.tensor(np.concatenate([item.ids[item.trained] for item in batch]))
        with self.autocast():
            return self._head.logprobs(features.head_input, targets, temperature, entropy_gradient=entropy_gradient)

    def tensor(self, integers: Any) -> Tensor:
        return torch.as_tensor(np.asarray(integers, dtype=np.int64), device=self.device)

    def keep_reference(self) -> None:
        """Copy the trained parameters as they are now. Matrices go in the precision in which they are multiplied."""
        embeddings = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        self._frozen = {
            name: local(p).to(self.dtype if p.ndim == 2 and id(p) not in embeddings else p.dtype, copy=True)
            for name, p in self.trained.items()
        }

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Be the starting model: with the kept copy of what is trained, or else with the adapter switched off."""
        if self._frozen is None:
            with adapters.switched_off(self.model):
                yield
            return
        # FSDP holds on to its shards' memory, so there the values change places instead.
        current = {name: local(p).clone() if self.shards else p.data for name, p in self.trained.items()}
        try:
            self._become(self._frozen)
            yield
        finally:
            self._become(current)

    def _become(self, weights: dict[str, Tensor]) -> None:
        self.release()
        for name, parameter in self.trained.items():
            if self.shards:
                local(parameter).copy_(weights[name])
            else:
                parameter.data = weights[name]

    @property
    def _head(self) -> Head:
        return self.head or Head(nn.Identity(), self.config.vocab_size)

    def _plain_features(self, batch: Batch) -> Features:
        """Every reply with its own copy of the prompt, padded on the right."""
        rows = [np.concatenate([item.prompt_ids, item.ids[:-1]]) for item in batch]
        width = max(map(len, rows))
        ids = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
        mask = np.arange(width) < np.array([[len(row)] for row in rows])
        wanted = [n * width + len(item.prompt_ids) - 1 + np.flatnonzero(item.trained) for n, item in enumerate(batch)]
        index = self.tensor(np.concatenate(wanted))
        return self._forward(index, input_ids=self.tensor(ids), attention_mask=self.tensor(mask))

    def _forward(self, wanted: Tensor | slice, **inputs: Any) -> Features:
        caught: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0].flatten(0, -2)[wanted])
            return caught[0][None, : 0 if self.head else None]  # no rows, if we compute the logits ourselves

        with contextlib.ExitStack() as stack:
            if (layer := self.model.get_output_embeddings()) is not None:
                stack.enter_context(layer.register_forward_pre_hook(intercept))
            stack.enter_context(self.autocast())
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, -2)
        if not caught:  # the model has no output layer that we can reach
            caught, logits = [logits[wanted]], logits[wanted]
        return Features(caught[0], caught[0] if self.head else logits)

    def _run_block(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not (self.activation_checkpointing and torch.is_grad_enabled()):
            return forward(*arguments, **options)
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """Return the model's stack of layers: the list that holds the most parameters."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=nn.ModuleList())


def _tick_both_ways(_module: nn.Module, _inputs: object, output: Any) -> None:
    tick()
    first = output[0] if isinstance(output, tuple) else output
    if isinstance(first, Tensor) and first.requires_grad:
        first.register_hook(lambda _: tick())
