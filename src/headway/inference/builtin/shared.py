"""The fast sampler: prefill a prompt once, decode its group against that copy, and keep the batch full."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headway.core.protocol import Limits
from headway.core.types import common_length
from headway.inference.builtin.cache import Shelf, Step
from headway.inference.builtin.drawing import Draft, Drawer
from headway.models.attention import Pair
from headway.models.layouts import Keep, Pieces
from headway.models.policy import PolicyModel


@dataclass(slots=True)
class _Slot:
    prompt: bytes
    logits: Tensor | None = None  # for a reply's first token; None until the prompt is prefilled


@dataclass(frozen=True, slots=True)
class _Parked:
    """What an episode had cached after its prompt when its turn ended."""

    prompt: bytes
    ids: list[int]
    layers: list[Pair]


class SharedSampler:
    """Live drafts fill rows 0 to n − 1 of the replies' shelf."""

    def __init__(self, network: PolicyModel, drawer: Drawer, limits: Limits, most_slots: int) -> None:
        self._network, self._drawer, self._limits, self._most_slots = network, drawer, limits, most_slots
        self._prompts, self._replies = Shelf(), Shelf()
        self._slots: list[_Slot] = []
        self._waiting: deque[Draft] = deque()
        self._live: list[tuple[Draft, int]] = []  # each with its prompt's slot
        self._parked: dict[int, _Parked] = {}  # by episode, oldest first

    def add(self, drafts: Sequence[Draft]) -> None:
        """A later turn goes first, so that episodes end and their parked keys are freed."""
        self._waiting.extendleft(draft for draft in reversed(drafts) if draft.earlier)
        self._waiting.extend(draft for draft in drafts if not draft.earlier)
        if everyone := [*self._waiting, *(draft for draft, _ in self._live)]:
            slots = min(self._most_slots, len({draft.prompt_ids.tobytes() for draft in everyone}))
            self._prompts.reserve(slots, max(len(draft.prompt_ids) for draft in everyone))
            longest = max(len(draft.earlier) + 1 for draft in everyone)
            self._replies.reserve(min(self._limits.sampling_rows, len(everyone)), longest)

    def forget(self, episode: int) -> None:
        self._parked.pop(episode, None)

    def step(self) -> None:
        """Give a token to each of the drafts that can join, or else to each live one."""
        first = len(self._live)
        self._admit()
        if first < len(self._live):
            self._prefill()
            self._begin([row for row in range(first, len(self._live)) if not self._live[row][0].earlier])
            self._resume([row for row in range(first, len(self._live)) if self._live[row][0].earlier])
        else:
            self._decode()
        self._retire()

    def _admit(self) -> None:
        tokens = 0
        while self._waiting and len(self._live) < self._limits.sampling_rows:
            draft = self._waiting[0]
            prompt = draft.prompt_ids.tobytes()
            slot = next((number for number, held in enumerate(self._slots) if held.prompt == prompt), None)
            cost = len(draft.prompt_ids) * (slot is None) + len(draft.earlier) - self._reusable(draft)
            if cost and tokens and tokens + cost > self._limits.micro_batch_tokens:
                return
            if slot is None and (slot := self._claim_slot(prompt)) is None:
                return
            tokens += cost
            self._live.append((self._waiting.popleft(), slot))

    def _claim_slot(self, prompt: bytes) -> int | None:
        """Prefer a slot that nobody needs, then a new one, then one whose episodes are between turns."""
        unused = sorted(set(range(len(self._slots))) - {slot for _, slot in self._live})
        awaited = {parked.prompt for parked in self._parked.values()}
        new = [len(self._slots)] if len(self._slots) < self._most_slots else []
        for slot in [*(n for n in unused if self._slots[n].prompt not in awaited), *new, *unused]:
            self._slots[slot : slot + 1] = [_Slot(prompt)]
            self._prompts.reserve(len(self._slots), 0)
            return slot
        return None

    def _reusable(self, draft: Draft) -> int:
        """Return how many of the draft's earlier tokens are parked. The last is always run, for its logits."""
        parked = None if draft.episode is None else self._parked.get(draft.episode)
        if parked is None or parked.prompt != draft.prompt_ids.tobytes():
            return 0
        return common_length(parked.ids, draft.earlier[:-1])

    def _prefill(self) -> None:
        network = self._network
        new = {slot: draft.prompt_ids for draft, slot in self._live if self._slots[slot].logits is None}
        slots = [slot for slot, prompt in new.items() if prompt.tobytes() not in network.prefilled]

        def shelve(layer: int, slot: int, keys: Tensor, values: Tensor) -> Pair:
            self._prompts.write(layer, slot, 0, keys, values)
            if layer == len(self._replies.layers):
                self._replies.allocate(keys, values)
            return keys, values

        for slot, prompt in new.items():
            if known := network.prefilled.get(prompt.tobytes()):
                self._slots[slot].logits = network.logits(known.last)[0]
                for layer, pair in enumerate(known.layers):
                    shelve(layer, slot, *pair)
        if slots:
            pieces = [(0, new[slot].tolist()) for slot in slots]
            found = self._run(pieces, lambda layer, piece, keys, values: shelve(layer, slots[piece], keys, values))
            for slot, logits in zip(slots, found, strict=True):
                self._slots[slot].logits = logits

    def _begin(self, rows: list[int]) -> None:
        logits = [logits for row in rows if (logits := self._slots[self._live[row][1]].logits) is not None]
        if rows:
            self._drawer.extend([self._live[row][0] for row in rows], torch.stack(logits))

    def _resume(self, rows: list[int]) -> None:
        """Run only what has been added to each episode since its last turn."""
        drafts = [self._live[row][0] for row in rows]
        known = [self._reusable(draft) for draft in drafts]

        def keep(layer: int, piece: int, keys: Tensor, values: Tensor) -> Pair:
            row, draft, start = rows[piece], drafts[piece], known[piece]
            if start and draft.episode is not None:
                old_keys, old_values = self._parked[draft.episode].layers[layer]
                self._replies.write(layer, row, 0, old_keys[:, :, :start], old_values[:, :, :start])
            self._replies.write(layer, row, start, keys, values)
            prompt = self._prompts.read(layer, self._live[row][1], len(draft.prompt_ids))
            rest = self._replies.read(layer, row, len(draft.earlier))
            return torch.cat([prompt[0], rest[0]], dim=2), torch.cat([prompt[1], rest[1]], dim=2)

        if rows:
            pieces = [(len(d.prompt_ids) + start, d.earlier[start:]) for d, start in zip(drafts, known, strict=True)]
            self._drawer.extend(drafts, self._run(pieces, keep))

    def _run(self, pieces: list[tuple[int, list[int]]], keep: Keep) -> Tensor:
        """Return the logits after each piece, which is a first position and tokens."""
        network, lengths = self._network, [len(ids) for _, ids in pieces]
        ids = network.tensor(np.concatenate([ids for _, ids in pieces]))
        positions = network.tensor(np.concatenate([start + np.arange(len(ids)) for start, ids in pieces]))
        layout, ends = Pieces(lengths, keep), network.tensor(np.cumsum(lengths) - 1)
        return network.logits(network.run(ids[None], positions[None], layout, ends))

    def _decode(self) -> None:
        network, drafts = self._network, [draft for draft, _ in self._live]
        seats = [(slot, len(draft.prompt_ids), draft.cached) for draft, slot in self._live]
        self._replies.reserve(0, max(cached for _, _, cached in seats) + 1)
        step = Step(self._prompts, self._replies, seats, network.device, network.native)
        ids = network.tensor([draft.ids[-1:] for draft in drafts])
        self._drawer.extend(drafts, network.logits(network.run(ids, step.positions[:, None], step, slice(None))))

    def _retire(self) -> None:
        """Drop finished drafts, and fill the gaps that they leave with the last rows."""
        for row, (draft, _) in enumerate(self._live):
            if draft.finish and draft.episode is not None:
                self._park(row, draft, draft.episode)
        alive = [row for row, (draft, _) in enumerate(self._live) if not draft.finish]
        sources = [row for row in alive if row >= len(alive)]
        if sources:
            gaps = [row for row in range(len(alive)) if self._live[row][0].finish]
            length = max(self._live[row][0].cached for row in sources)
            self._replies.move(self._network.tensor(sources), self._network.tensor(gaps), length)
            for gap, source in zip(gaps, sources, strict=True):
                self._live[gap] = self._live[source]
        del self._live[len(alive) :]

    def _park(self, row: int, draft: Draft, episode: int) -> None:
        """At most as many are parked as there are rows. One that is dropped is only computed again."""
        pairs = (self._replies.read(layer, row, draft.cached) for layer in range(len(self._replies.layers)))
        layers = [(keys.clone(), values.clone()) for keys, values in pairs]
        self.forget(episode)
        self._parked[episode] = _Parked(draft.prompt_ids.tobytes(), draft.earlier + draft.ids[:-1], layers)
        if len(self._parked) > self._limits.sampling_rows:
            self.forget(next(iter(self._parked)))
