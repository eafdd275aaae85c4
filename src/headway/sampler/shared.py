"""The fast sampler: prefill a prompt once, decode its group against that copy, and keep the batch full."""

from __future__ import annotations

import itertools
from collections import deque

import numpy as np
from torch import Tensor

from headway.core.protocol import Sample
from headway.model.attention import Packed
from headway.model.network import Network
from headway.sampler.cache import Cache, Seat, Step
from headway.sampler.drawing import Draft, Drawer


class SharedSampler:
    def __init__(self, network: Network, request: Sample, drawer: Drawer, families: list[list[Draft]]) -> None:
        """families: drafts that have the same prompt, each no larger than the limit on rows."""
        self._network, self._drawer, self._waiting = network, drawer, deque(families)
        self._prefill_tokens = request.limits.micro_batch_tokens
        self._rows = min(request.limits.sampling_rows, sum(map(len, families)))
        members = max(map(len, families))
        self._slots = min(len(families), self._rows, 2 * -(-self._rows // members))  # a straggler keeps its slot
        self._cache = Cache(
            slots=self._slots,
            members=members,
            rows=self._rows,
            prompt_length=max(len(family[0].prompt_ids) for family in families),
            reply_length=request.sampling.max_new_tokens,
        )
        self._live: list[tuple[Draft, Seat]] = []  # by row of the cache

    def run(self) -> None:
        while self._waiting or self._live:
            if joining := self._admit():
                self._prefill(joining)
            else:
                self._decode()
                self._retire()

    def _admit(self) -> list[tuple[int, list[Draft]]]:
        """Return as many waiting families as there are rows and slots for, each with its slot."""
        joining: list[tuple[int, list[Draft]]] = []
        rows, tokens = len(self._live), 0
        for slot in sorted(set(range(self._slots)) - {seat.slot for _, seat in self._live}):
            if not self._waiting:
                break
            rows, tokens = rows + len(self._waiting[0]), tokens + len(self._waiting[0][0].prompt_ids)
            if rows > self._rows or (joining and tokens > self._prefill_tokens):
                break
            joining.append((slot, self._waiting.popleft()))
        return joining

    def _prefill(self, joining: list[tuple[int, list[Draft]]]) -> None:
        network, calls = self._network, itertools.count()
        prompts = [family[0].prompt_ids for _, family in joining]
        lengths = [len(prompt) for prompt in prompts]

        def keep(family: int, keys: Tensor, values: Tensor) -> None:
            self._cache.keep_prompt(next(calls) // len(joining), joining[family][0], keys, values)

        ids, positions = np.concatenate(prompts), np.concatenate([np.arange(length) for length in lengths])
        layout, ends = Packed([[length] for length in lengths], keep), network.tensor(np.cumsum(lengths) - 1)
        logits = network.logits(network.run(network.tensor(ids)[None], network.tensor(positions)[None], layout, ends))
        rows = network.tensor([number for number, (_, family) in enumerate(joining) for _ in family])
        self._drawer.extend([draft for _, family in joining for draft in family], logits[rows])
        for slot, family in joining:
            self._live += [
                (d, Seat(slot, member, len(d.prompt_ids))) for member, d in enumerate(family) if not d.finish
            ]

    def _decode(self) -> None:
        network, drafts = self._network, [draft for draft, _ in self._live]
        cached = [len(draft.ids) - 1 for draft in drafts]
        step = Step(self._cache, [seat for _, seat in self._live], cached, network.device)
        ids = network.tensor([draft.ids[-1:] for draft in drafts])
        self._drawer.extend(drafts, network.logits(network.run(ids, step.positions[:, None], step, slice(None))))

    def _retire(self) -> None:
        """Drop finished replies, and fill the gaps that they leave with the last rows."""
        alive = [row for row, (draft, _) in enumerate(self._live) if not draft.finish]
        sources = [row for row in alive if row >= len(alive)]
        if sources:
            gaps = [row for row in range(len(alive)) if self._live[row][0].finish]
            length = max(len(self._live[row][0].ids) for row in sources)
            self._cache.move_rows(self._network.tensor(sources), self._network.tensor(gaps), length)
            for gap, source in zip(gaps, sources, strict=True):
                self._live[gap] = self._live[source]
        del self._live[len(alive) :]
