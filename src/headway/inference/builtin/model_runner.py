"""The passes of the model that the scheduler's rows need: prefill, and bursts of decoding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.inference.builtin.kv_cache import KVCache
from headway.inference.builtin.scheduler import SCRATCH_PAGE, SCRATCH_STATE, CachedPrompt, Row
from headway.inference.builtin.state_cache import StateCache
from headway.inference.builtin.token_sampler import Burst, TokenSampler
from headway.models.attention import AttentionSpec, KeysValues, Mixer, State
from headway.models.devices import upload
from headway.models.kernels.cuda.graphs import GraphRunner
from headway.models.kernels.paged import DecodeKernel, PagedBatch
from headway.models.layouts import Memory
from headway.models.policy import PolicyModel
from headway.models.prefix_tree import Branch
from headway.models.tokens import Context, Tokens, as_tree

_FEWEST_ROWS = 8  # in a CUDA graph. This is the size that the load check tries


@dataclass(frozen=True, slots=True)
class PagedLayout:
    """The layout of one decoding pass: a token for each row."""

    kernel: DecodeKernel
    cache: KVCache
    batch: PagedBatch
    states: StateCache
    state_slots: Tensor  # [rows]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Map [rows, heads, 1, width] inputs to [rows, 1, heads, width]."""
        new = key[:, :, 0], value[:, :, 0]
        return self.kernel(query[:, :, 0], new, self.cache.layers[layer], self.batch, spec)[:, None]

    def mix(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        output, state = mixer(hidden, self.states.read(layer, self.state_slots))
        self.states.write(layer, self.state_slots, state)
        return output


class Places(NamedTuple):
    """Where the rows of a burst lie in the caches."""

    page_table: Tensor  # [rows, pages]
    numbers: Tensor  # [3, rows], so that one upload carries them; see `ModelRunner._upload_places`


def _unpacked(state: tuple[Tensor, ...]) -> tuple[Places, Burst]:
    """Return the two parts of a step's state, which a CUDA graph takes as one flat tuple."""
    return Places(*state[: len(Places._fields)]), Burst(*state[len(Places._fields) :])


class ModelRunner:
    """Runs the model on the scheduler's rows, fills the KV cache, and hands the logits to the token sampler."""

    def __init__(self, policy: PolicyModel, sampler: TokenSampler, cache: KVCache, page_size: int) -> None:
        self._policy = policy
        self._sampler = sampler
        self._cache = cache
        self._states = StateCache(policy.device)
        self._page_size = page_size
        self._graphs: GraphRunner[tuple[Tensor, ...]] | None = None
        self._widest_table = 1

    def grow(self, pages: int) -> None:
        """Make the KV cache this large."""
        self._forget_graphs()
        self._cache.grow(pages)

    def grow_states(self, slots: int) -> None:
        self._forget_graphs()
        self._states.grow(slots)

    def _forget_graphs(self) -> None:
        """Have the graphs captured anew, since a cache is about to move."""
        self._graphs = GraphRunner(self._policy.device) if self._policy.fast.cuda_graphs else None

    def prefill(self, rows: list[Row]) -> None:
        """Cache all that these rows hold so far, and draw a token for each."""
        prompts = _distinct_prompts(rows)
        self._prefill_prompts([prompt for prompt in prompts if prompt.last is None])
        # A row writes on in its prompt's last, partly filled page, so it needs its own copy of that page.
        need_copy = [row for row in rows if not row.reused and len(row.prompt.pages) > row.shared]
        if need_copy:
            last_pages = [row.prompt.pages[-1] for row in need_copy]
            self._cache.copy_pages(last_pages, [row.page_table[row.shared] for row in need_copy])
        from_prompt = [row for row in rows if not row.reused]
        if self._policy.mixers and from_prompt:
            self._states.copy([row.prompt.state for row in from_prompt], [row.state for row in from_prompt])

        fresh = [row for row in rows if row.sequence.length == len(row.prompt.ids)]
        continued = [row for row in rows if row.sequence.length > len(row.prompt.ids)]
        logits = []
        if fresh:
            logits.append(self._logits_after_prompts(fresh))
        if continued:
            logits.append(self._prefill_continuations(continued))
        sequences = [row.sequence for row in fresh + continued]
        slots = [row.slot for row in fresh + continued]
        self._sampler.assign_slots(sequences, slots)
        self._sampler.draw_one(sequences, slots, torch.cat(logits) if len(logits) > 1 else logits[0])

    def decode(self, rows: list[Row], steps: int) -> None:
        """Draw up to so many tokens for each row. The host waits for the device once, at the end."""
        sequences = [row.sequence for row in rows]
        size = padded_rows(len(rows)) if self._graphs else len(rows)
        burst = self._sampler.begin(sequences, [row.slot for row in rows], rows=size, steps=steps)
        places = self._upload_places(rows, size)
        state: tuple[Tensor, ...] = (*places, *burst)
        required = size == _FEWEST_ROWS
        if self._graphs and self._policy.mixers and not self._graphs.has_tried(state):
            # A step that cannot be captured breaks off midway, with some states moved on. So try it on idle rows.
            idle = self._sampler.begin([], [], rows=size, steps=steps)
            self._graphs.repeat(self._step, (*(place.clone() for place in places), *idle), 1, required=required)
        steps = min(steps, max(sequence.remaining for sequence in sequences))
        if self._graphs:
            state = self._graphs.repeat(self._step, state, steps, required=required)
        else:
            for _ in range(steps):
                self._step(state)
        self._sampler.collect(sequences, _unpacked(state)[1], steps)

    def _step(self, state: tuple[Tensor, ...]) -> None:
        """Run each row's newest token and draw its next. The host may not read any value that is on the device."""
        (page_table, numbers), burst = _unpacked(state)
        first_positions, position_offsets, state_slots = numbers
        idle = burst.remaining == 0  # such a row attends to one token, and writes to the scratch page and state
        positions = (first_positions + burst.step).masked_fill_(idle, 0)
        pages = page_table.gather(1, positions[:, None] // self._page_size)[:, 0].long()
        batch = PagedBatch(
            page_table=page_table,
            lengths=positions + 1,
            write_pages=pages.masked_fill_(idle, SCRATCH_PAGE),
            write_offsets=positions % self._page_size,
        )
        if self._policy.mixers:
            state_slots = state_slots.masked_fill(idle, SCRATCH_STATE)
        if self._policy.vision:
            positions = positions + position_offsets
        layout = PagedLayout(self._policy.fast.decode_kernel, self._cache, batch, self._states, state_slots)
        features = self._policy.run(burst.tokens[:, None], positions[:, None], layout, slice(None))
        self._sampler.draw(burst, self._policy.logits(features.head_input))

    def _upload_places(self, rows: list[Row], size: int) -> Places:
        """Return the page table, [size, pages], and three numbers for each row, [3, size]. Extra rows are padding.

        Those are its newest token's place, what its pictures add to that to give a position, and its state slot.
        """
        width = max(len(row.page_table) for row in rows)
        if self._graphs:  # each new width would take new graphs
            longest = max(row.sequence.max_length for row in rows)
            power_of_two = 1 << (longest // self._page_size).bit_length()
            self._widest_table = max(self._widest_table, power_of_two)
            width = self._widest_table
        vision = self._policy.vision
        page_table = np.full((size, width), SCRATCH_PAGE, np.int32)
        numbers = np.zeros((3, size), np.int64)
        for number, row in enumerate(rows):
            page_table[number, : len(row.page_table)] = row.page_table
            offset = vision.position_offset(row.sequence.pictures) if vision else 0
            numbers[:, number] = row.sequence.length - 1, offset, row.state
        return Places(upload(page_table, self._policy.device), upload(numbers, self._policy.device))

    def _prefill_prompts(self, prompts: list[CachedPrompt]) -> None:
        """Run the prompts as one prefix tree, so that a system prompt is computed once for all of them."""
        policy = self._policy
        cache = self._cache
        for prompt in prompts:
            if known := policy.prefilled.get(prompt.key):  # the learner has run it, for its update
                prompt.last = known.last.head_input[0]
                prompt_places = cache.places([(prompt.pages, range(len(prompt.ids)))])
                for layer, (keys, values) in enumerate(known.layers):
                    cache.write(layer, prompt_places, keys, values)
                self._store_states([prompt.state], [known.states])
        prompts = [prompt for prompt in prompts if prompt.last is None]
        if not prompts:
            return
        tree, row = as_tree(policy.tokens([Context(prompt.ids, prompt.pictures) for prompt in prompts]))
        places = cache.places([(prompt.pages, range(len(prompt.ids))) for prompt in prompts])
        tokens = policy.tensor(np.concatenate(tree.paths))
        ends = [int(path[-1]) for path in tree.paths]

        def store(layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            cache.write(layer, places, keys.index_select(2, tokens), values.index_select(2, tokens))
            return keys, values

        memory = Memory(keys=store, states_after={end: [] for end in ends})
        features = policy.run_branches(row, tree.branches, policy.tensor(ends), memory)
        self._store_states([prompt.state for prompt in prompts], [memory.states_after[end] for end in ends])
        for prompt, last in zip(prompts, features.head_input, strict=True):
            prompt.last = last

    def _store_states(self, slots: list[int], states: list[list[State]]) -> None:
        if self._policy.mixers:
            self._states.store(slots, states)

    def _logits_after_prompts(self, rows: list[Row]) -> Tensor:
        """Return the logits of each row's first token, [rows, vocabulary]. They are computed once for each prompt."""
        numbers = {prompt: number for number, prompt in enumerate(_distinct_prompts(rows))}
        logits = self._policy.logits(torch.stack([prompt.last for prompt in numbers]))
        return logits.index_select(0, self._policy.tensor([numbers[row.prompt] for row in rows]))

    def _prefill_continuations(self, rows: list[Row]) -> Tensor:
        """Run what follows each row's cached tokens: a tool's result, or what it lost when it was preempted.

        Return the logits of each row's next token, [rows, vocabulary].
        """
        policy = self._policy
        cache = self._cache
        new = [range(len(row.prompt.ids) + row.reused, row.sequence.length) for row in rows]
        written = cache.places([(row.page_table, own) for row, own in zip(rows, new, strict=True)])
        everything = cache.places([(row.page_table, range(row.sequence.length)) for row in rows])
        branches = []
        start = 0  # the keys are each row's whole context, one row after another
        for own in new:
            cached = range(start, start + own.start)
            branches.append(Branch(own=range(cached.stop, start + own.stop), past=(cached,)))
            start += own.stop

        def through_cache(layer: int, keys: Tensor, values: Tensor) -> KeysValues:
            cache.write(layer, written, keys, values)
            return cache.read(layer, everything)

        contexts = policy.tokens([row.sequence.with_pictures for row in rows])
        new_tokens = Tokens.joined([context[own.start :] for context, own in zip(contexts, new, strict=True)])
        ends = policy.tensor(np.cumsum([len(own) for own in new]) - 1)
        before = {b.own.start - 1: self._states.states_of(row.state) for b, row in zip(branches, rows, strict=True)}
        memory = Memory(keys=through_cache, states_before=before, states_after={b.own[-1]: [] for b in branches})
        features = policy.run_branches(new_tokens, branches, ends, memory)
        self._store_states([row.state for row in rows], list(memory.states_after.values()))
        return policy.logits(features.head_input)


def padded_rows(rows: int) -> int:
    """Return the size of the graph that serves this many rows. An idle row costs little, and a capture much."""
    if rows > 64:
        return -(-rows // 64) * 64  # the next multiple of 64
    power_of_two = 1 << (rows - 1).bit_length()
    return max(_FEWEST_ROWS, power_of_two)


def _distinct_prompts(rows: list[Row]) -> list[CachedPrompt]:
    return list(dict.fromkeys(row.prompt for row in rows))
