"""The decoding engine: schedule, run, retire. It is the same on a CPU and a GPU, for one turn and for many."""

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
# Decoding steps between two reads of the tokens. On a CPU a read is free, and running a finished row is not.
BURST = {"cpu": 1, "cuda": 16}
_SPARE_PAGES = 2  # the scratch page, and the copy of a prompt's last one


class Engine:
    """Generates sequences by continuous batching over a paged KV cache. Call `step` until they have finished."""

    def __init__(
        self, policy: PolicyModel, sampler: TokenSampler, limits: Limits, *, poison_cache: bool = False
    ) -> None:
        page_size = PAGE_SIZE[policy.device.type]
        self._burst = BURST[policy.device.type]
        self._limits = limits
        self._recurrent = bool(policy.mixers)
        self._scheduler = Scheduler(
            page_size=page_size,
            max_rows=limits.sampling_rows,
            prefill_tokens=limits.micro_batch_tokens,
            recurrent=self._recurrent,
        )
        cache = KVCache(page_size, policy.device, poisoned=poison_cache)
        self._runner = ModelRunner(policy, sampler, cache, page_size)

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences, and grow the cache if they call for a larger one."""
        if not sequences:
            return
        scheduler = self._scheduler
        scheduler.add(sequences)
        pages = cache_pages(scheduler, sequences, self._limits)
        if pages > scheduler.pages:
            self._runner.grow(pages)
            scheduler.grow(pages)
        states = state_slots(scheduler, self._limits) if self._recurrent else 0
        if states > scheduler.states:
            self._runner.grow_states(states)
            scheduler.grow_states(states)

    def forget(self, episode: int) -> None:
        """Free the pages that were kept for this episode's next turn."""
        self._scheduler.forget(episode)

    def step(self) -> None:
        """Prefill the waiting sequences that can join. If none can, decode a burst for those that are running."""
        if admitted := self._scheduler.admit():
            self._runner.prefill(admitted)
        else:
            rows = self._scheduler.make_room(self._burst)
            self._runner.decode(rows, self._burst)
        self._scheduler.retire()


def cache_pages(scheduler: Scheduler, sequences: list[Sequence], limits: Limits) -> int:
    """Return how many pages the cache should have.

    That is what the limit allows and these sequences could fill, but always enough for the longest of them.
    """
    pages = limits.cache_tokens // scheduler.page_size
    if all(sequence.episode is None for sequence in sequences):  # or else turns of any length may follow
        pages = min(pages, _most_pages_in_use(scheduler, sequences, limits.sampling_rows) + _SPARE_PAGES)
    longest = max(sequence.max_length for sequence in sequences)
    return max(pages, scheduler.pages_for(longest) + _SPARE_PAGES)


def state_slots(scheduler: Scheduler, limits: Limits) -> int:
    """Return how many recurrent states may be in use: one for each row and each row's prompt, and the scratch one."""
    sequences = [*scheduler.waiting, *(row.sequence for row in scheduler.running)]
    rows = limits.sampling_rows
    if any(sequence.episode is not None for sequence in sequences):  # what is spare then serves those between turns
        return 2 * rows + 1
    prompts = {sequence.prompt_key for sequence in sequences}
    return min(rows, len(sequences)) + min(rows, len(prompts)) + 1


def _most_pages_in_use(scheduler: Scheduler, sequences: list[Sequence], rows: int) -> int:
    """Return the pages of every distinct prompt, plus those of the `rows` completions that may need the most."""
    prompt_lengths = {sequence.prompt_key: len(sequence.prompt_ids) for sequence in sequences}
    prompt_pages = sum(scheduler.pages_for(length) for length in prompt_lengths.values())
    completion_pages = []
    for sequence in sequences:
        shared_pages = len(sequence.prompt_ids) // scheduler.page_size
        completion_pages.append(scheduler.pages_for(sequence.max_length) - shared_pages)
    return prompt_pages + sum(heapq.nlargest(rows, completion_pages))
