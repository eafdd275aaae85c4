"""The decoding engine: schedule, run, retire. It is the same on a CPU and a GPU, for single replies and for turns."""

from __future__ import annotations

import heapq

from headway.inference.builtin.kv_cache import KVCache
from headway.inference.builtin.model_runner import ModelRunner
from headway.inference.builtin.scheduler import Scheduler
from headway.inference.builtin.sequence import Sequence
from headway.inference.builtin.token_sampler import TokenSampler
from headway.models.policy import PolicyModel
from headway.protocol import Limits

PAGE_SIZE = {"cpu": 16, "cuda": 64}  # tokens
BURST = {"cpu": 1, "cuda": 16}  # steps between two looks at the tokens. On a CPU a look is free, and an idle row is not
_SPARE_PAGES = 2  # the scratch page, and the copy of a prompt's last one


class Engine:
    def __init__(
        self, policy: PolicyModel, sampler: TokenSampler, limits: Limits, *, poison_cache: bool = False
    ) -> None:
        page_size, self._burst, self._limits = PAGE_SIZE[policy.device.type], BURST[policy.device.type], limits
        self._scheduler = Scheduler(
            page_size=page_size, max_rows=limits.sampling_rows, prefill_tokens=limits.micro_batch_tokens
        )
        self._runner = ModelRunner(policy, sampler, KVCache(page_size, policy.device, poisoned=poison_cache), page_size)

    def add(self, sequences: list[Sequence]) -> None:
        if sequences and (pages := cache_pages(self._scheduler, sequences, self._limits)) > self._scheduler.pages:
            self._runner.grow(pages)
            self._scheduler.grow(pages)
        self._scheduler.add(sequences)

    def forget(self, episode: int) -> None:
        self._scheduler.forget(episode)

    def step(self) -> None:
        """Start the sequences that can join, or else take those that run a burst further."""
        if admitted := self._scheduler.admit():
            self._runner.prefill(admitted)
        else:
            self._runner.decode(self._scheduler.make_room(self._burst), self._burst)
        self._scheduler.retire()


def cache_pages(scheduler: Scheduler, sequences: list[Sequence], limits: Limits) -> int:
    """Return the size of the cache: what the limit allows and these sequences could fill, but room for the longest."""
    pages = limits.cache_tokens // scheduler.page_size
    if all(sequence.episode is None for sequence in sequences):  # or else turns of any length may follow
        prompts = {sequence.prompt_key: len(sequence.prompt_ids) for sequence in sequences}
        own = (scheduler.pages_for(x.max_length) - len(x.prompt_ids) // scheduler.page_size for x in sequences)
        most = sum(map(scheduler.pages_for, prompts.values())) + sum(heapq.nlargest(limits.sampling_rows, own))
        pages = min(pages, most + _SPARE_PAGES)
    return max(pages, scheduler.pages_for(max(sequence.max_length for sequence in sequences)) + _SPARE_PAGES)
