"""Which sequences run, and which pages of the KV cache each has. No tensor is touched here.

A group shares the full pages of its prompt. Each reply has its own pages from there on, starting with a copy of the
prompt's last, partly filled one. A reply takes pages as it grows, so short replies leave room for more rows. When pages
run out the newest row is preempted. It is parked, like an episode between its turns: it keeps its pages until others
need them, and later computes again only what it has lost.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from headway.inference.builtin.sequence import Sequence
from headway.types import Ids, common_length

SCRATCH_PAGE = 0  # where rows that only pad a batch write; it is never handed out
_HEADROOM = 2  # pages left for each running row to grow into, so that one just admitted is not preempted at once
_READ_COST = 8  # this many cached tokens take as much of a prefill's memory as one new token


@dataclass(slots=True, eq=False)
class CachedPrompt:
    key: bytes
    ids: Ids
    pages: list[int]
    rows: int = 0  # that are running on it
    last: Any = None  # the output layer's input at its last token; None until it is prefilled


@dataclass(slots=True, eq=False)
class Row:
    """A running sequence."""

    sequence: Sequence
    prompt: CachedPrompt
    page_table: list[int]  # the prompt's full pages, and then its own
    shared: int  # how many of those are the prompt's
    reused: int  # tokens after the prompt that were still cached when it was admitted
    slot: int  # indexes state that is kept by row and not by token, such as the tokens seen so far


@dataclass(slots=True)
class _Parked:
    prompt_key: bytes
    ids: list[int]  # the tokens after the prompt that were cached; only those that `pages` still reaches count
    pages: list[int]


class Scheduler:
    def __init__(self, *, page_size: int, max_rows: int, prefill_tokens: int) -> None:
        self.page_size, self._prefill_tokens = page_size, prefill_tokens
        self.pages = SCRATCH_PAGE + 1
        self.waiting: deque[Sequence] = deque()
        self.running: list[Row] = []  # oldest first
        self._free_pages: list[int] = []  # a heap: with low pages first, a CPU never touches the rest
        self._free_slots = list(reversed(range(max_rows)))
        self._prompts: dict[bytes, CachedPrompt] = {}  # oldest first
        self._parked: dict[Hashable, _Parked] = {}  # by episode, or else by sequence; oldest first

    def grow(self, pages: int) -> None:
        """Have this many pages in all. They must hold the longest sequence, the scratch page and one more."""
        self._free(range(self.pages, pages))
        self.pages = pages

    def add(self, sequences: list[Sequence]) -> None:
        """A later turn goes first, so that episodes end and their pages are freed."""
        self.waiting.extendleft(sequence for sequence in reversed(sequences) if sequence.earlier)
        self.waiting.extend(sequence for sequence in sequences if not sequence.earlier)

    def forget(self, episode: int) -> None:
        if parked := self._parked.pop(episode, None):
            self._free(parked.pages)

    def admit(self) -> list[Row]:
        """Start as many waiting sequences as there are pages for, and one prefill can take."""
        if not (self.waiting and self._free_slots):
            return []
        admitted: list[Row] = []
        spare = self._available() - sum(self._headroom(row.sequence) for row in self.running)
        tokens = 0
        while self.waiting and self._free_slots:
            sequence = self.waiting[0]
            reused = self._reusable(sequence)
            cost = self._prefill_cost(sequence, reused)
            spare -= self._pages_needed(sequence) + self._headroom(sequence)
            if (spare < 0 and self.running) or (cost and tokens and tokens + cost > self._prefill_tokens):
                break
            tokens += cost
            admitted.append(self._start(self.waiting.popleft(), reused))
        return admitted

    def make_room(self, steps: int) -> list[Row]:
        """Give each row the pages for so many more tokens, preempting the newest if need be. Return those that run."""
        served = 0
        while served < len(self.running):
            row = self.running[served]
            cached = row.sequence.length - 1 + min(steps, row.sequence.remaining)  # the newest token is not yet cached
            missing = self.pages_for(cached) - len(row.page_table)
            if missing <= len(self._free_pages) or missing <= self._available():
                row.page_table += self._take(missing)
                served += 1
            else:
                newest = self.running.pop()
                self._stop(newest, park=True)
                self.waiting.appendleft(newest.sequence)
        return self.running

    def retire(self) -> None:
        """Drop the rows that have finished. An episode is parked for its next turn."""
        for row in self.running:
            if row.sequence.finish:
                self._stop(row, park=row.sequence.episode is not None)
        self.running = [row for row in self.running if not row.sequence.finish]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _shared_pages(self, sequence: Sequence) -> int:
        return len(sequence.prompt_ids) // self.page_size

    def _headroom(self, sequence: Sequence) -> int:
        return min(_HEADROOM, self.pages_for(sequence.max_length) - self.pages_for(sequence.length))

    def _pages_needed(self, sequence: Sequence) -> int:
        """Return by how much admitting it would lower `_available`."""
        prompt = self._prompts.get(sequence.prompt_key)
        for_prompt = 0 if prompt and prompt.rows else self.pages_for(len(sequence.prompt_ids))
        return for_prompt + self.pages_for(sequence.length) - self._shared_pages(sequence)

    def _prefill_cost(self, sequence: Sequence, reused: int) -> int:
        cost = 0 if sequence.prompt_key in self._prompts else len(sequence.prompt_ids)
        if new := sequence.length - len(sequence.prompt_ids) - reused:
            cost += new + (sequence.length - new) // _READ_COST
        return cost

    def _reusable(self, sequence: Sequence) -> int:
        """Return how many of its tokens after the prompt are parked. The last is always run, for its logits."""
        parked = self._parked.get(_owner(sequence))
        if parked is None or parked.prompt_key != sequence.prompt_key:
            return 0
        reached = len(parked.pages) * self.page_size - len(sequence.prompt_ids) % self.page_size
        return common_length(parked.ids[:reached], sequence.after_prompt[:-1])

    def _start(self, sequence: Sequence, reused: int) -> Row:
        shared, own = self._shared_pages(sequence), []
        if parked := self._parked.pop(_owner(sequence), None):
            kept = self.pages_for(len(sequence.prompt_ids) + reused) - shared if reused else 0
            own = parked.pages[:kept]
            self._free(parked.pages[kept:])
        prompt = self._prompts.get(sequence.prompt_key)
        if prompt is None:
            pages = self._take(self.pages_for(len(sequence.prompt_ids)))
            prompt = self._prompts[sequence.prompt_key] = CachedPrompt(sequence.prompt_key, sequence.prompt_ids, pages)
        prompt.rows += 1
        own += self._take(self.pages_for(sequence.length) - shared - len(own))
        row = Row(sequence, prompt, prompt.pages[:shared] + own, shared, reused, self._free_slots.pop())
        self.running.append(row)
        return row

    def _stop(self, row: Row, *, park: bool) -> None:
        sequence, own = row.sequence, row.page_table[row.shared :]
        row.prompt.rows -= 1
        self._free_slots.append(row.slot)
        if park and own:
            if stale := self._parked.pop(_owner(sequence), None):  # an agent may take two turns at once
                self._free(stale.pages)
            self._parked[_owner(sequence)] = _Parked(sequence.prompt_key, sequence.after_prompt[:-1], own)
        else:
            self._free(own)

    def _available(self) -> int:
        """Return the pages that no running row uses."""
        idle = sum(len(prompt.pages) for prompt in self._prompts.values() if not prompt.rows)
        return len(self._free_pages) + idle + sum(len(parked.pages) for parked in self._parked.values())

    def _take(self, count: int) -> list[int]:
        while len(self._free_pages) < count:
            self._evict()
        return [heapq.heappop(self._free_pages) for _ in range(count)]

    def _evict(self) -> None:
        """Free a prompt that nobody runs on or is parked on, or else the last page of whoever was parked first."""
        awaited = {parked.prompt_key for parked in self._parked.values()}
        idle = (key for key, prompt in self._prompts.items() if not prompt.rows and key not in awaited)
        if (key := next(idle, None)) is not None:
            self._free(self._prompts.pop(key).pages)
            return
        owner, parked = next(iter(self._parked.items()))
        self._free([parked.pages.pop()])
        if not parked.pages:
            del self._parked[owner]

    def _free(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free_pages, page)


def _owner(sequence: Sequence) -> Hashable:
    return sequence if sequence.episode is None else sequence.episode
