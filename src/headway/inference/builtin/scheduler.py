"""Decide which sequences run, and which pages of the KV cache each has. No tensor is touched here.

A group shares the full pages of its prompt. Each completion has its own pages from there on, starting with a copy of
the prompt's last, partly filled one. A completion takes pages as it grows, so short ones leave room for more rows. When
pages run out the newest row is preempted. It is parked, like an episode between its turns: it keeps its pages until
others need them, and later computes again only what it has lost.

A hybrid model also has a recurrent state, which sums up all of a sequence's tokens. Each prompt and each row holds one
in a state slot, and a row starts from a copy of its prompt's. A state cannot be wound back, so a parked one serves only
if all the tokens in it are still wanted.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from headway.inference.builtin.sequence import Sequence
from headway.picture import Pictures
from headway.types import Ids, common_length

SCRATCH_PAGE = 0  # where rows that only pad a batch write; it is never handed out
SCRATCH_STATE = 0  # likewise for recurrent states. Without any, every row has this one
_HEADROOM = 2  # pages left for each running row to grow into, so that one just admitted is not preempted at once
_READ_COST = 8  # this many cached tokens take as much of a prefill's memory as one new token


@dataclass(slots=True, eq=False)
class CachedPrompt:
    """A prompt's pages in the KV cache, which all its completions share."""

    key: bytes
    ids: Ids
    pictures: Pictures
    pages: list[int]
    state: int  # the slot of its recurrent state
    rows: int = 0  # how many are running on it
    last: Any = None  # the output layer's input at its last token, [width]; None until it is prefilled


@dataclass(slots=True, eq=False)
class Row:
    """A running sequence."""

    sequence: Sequence
    prompt: CachedPrompt
    page_table: list[int]  # the prompt's full pages, and then its own
    shared: int  # how many of those are the prompt's
    reused: int  # tokens after the prompt that were still cached when it was admitted
    slot: int  # indexes state that is kept by row and not by token, such as the tokens seen so far
    state: int  # the slot of its recurrent state


@dataclass(slots=True)
class _Parked:
    """The pages that a preempted sequence, or an episode between two turns, keeps until others need them."""

    prompt_key: bytes
    ids: list[int]  # the tokens after the prompt that were cached; only those that `pages` still reaches count
    pictures: Pictures  # among those
    pages: list[int]
    state: int


class Scheduler:
    """Moves sequences from `waiting` to `running`, and hands out the pages of the KV cache."""

    def __init__(self, *, page_size: int, max_rows: int, prefill_tokens: int, recurrent: bool = False) -> None:
        self.page_size = page_size
        self._prefill_tokens = prefill_tokens
        self.pages = SCRATCH_PAGE + 1
        self._recurrent = recurrent
        self.states = SCRATCH_STATE + 1
        self._free_states: list[int] = []  # a heap
        self.waiting: deque[Sequence] = deque()
        self.running: list[Row] = []  # oldest first
        self._free_pages: list[int] = []  # a heap: with low pages first, a CPU never touches the rest
        self._free_slots = list(reversed(range(max_rows)))
        self._prompts: dict[bytes, CachedPrompt] = {}  # oldest first
        self._parked: dict[Hashable, _Parked] = {}  # by episode, or else by sequence; oldest first

    def grow(self, pages: int) -> None:
        """Raise the total to this many pages. They must hold the longest sequence, the scratch page and one more."""
        self._free(range(self.pages, pages))
        self.pages = pages

    def grow_states(self, states: int) -> None:
        """Raise the total to this many state slots. They must serve the running rows, their prompts and the scratch."""
        for state in range(self.states, states):
            self._free_state(state)
        self.states = states

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences. A later turn goes first, so that episodes end and their pages are freed."""
        self.waiting.extendleft(sequence for sequence in reversed(sequences) if sequence.earlier)
        self.waiting.extend(sequence for sequence in sequences if not sequence.earlier)

    def forget(self, episode: int) -> None:
        """Free the pages that are parked for this episode's next turn."""
        self._unpark(episode)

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
            out_of_pages = spare < 0 and bool(self.running)
            prefill_is_full = cost > 0 and tokens > 0 and tokens + cost > self._prefill_tokens
            if out_of_pages or prefill_is_full:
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
                overshot = self._recurrent and row.sequence.finish == "stop"  # a burst may have run on past the string
                self._stop(row, park=row.sequence.episode is not None and not overshot)
        self.running = [row for row in self.running if not row.sequence.finish]

    def pages_for(self, tokens: int) -> int:
        """Return how many pages hold this many tokens."""
        return -(-tokens // self.page_size)

    def _shared_pages(self, sequence: Sequence) -> int:
        return len(sequence.prompt_ids) // self.page_size

    def _headroom(self, sequence: Sequence) -> int:
        return min(_HEADROOM, self.pages_for(sequence.max_length) - self.pages_for(sequence.length))

    def _pages_needed(self, sequence: Sequence) -> int:
        """Return by how much admitting it would lower `_available`."""
        prompt = self._prompts.get(sequence.prompt_key)
        prompt_pages = 0 if prompt and prompt.rows else self.pages_for(len(sequence.prompt_ids))
        own_pages = self.pages_for(sequence.length) - self._shared_pages(sequence)
        return prompt_pages + own_pages

    def _prefill_cost(self, sequence: Sequence, reused: int) -> int:
        """Return how much of a prefill's memory the sequence would take, counted in new tokens."""
        cost = 0 if sequence.prompt_key in self._prompts else len(sequence.prompt_ids)
        new_tokens = sequence.length - len(sequence.prompt_ids) - reused
        if new_tokens:
            cached_tokens = sequence.length - new_tokens
            cost += new_tokens + cached_tokens // _READ_COST
        return cost

    def _reusable(self, sequence: Sequence) -> int:
        """Return how many of its tokens after the prompt are parked. The last is always run, for its logits."""
        parked = self._parked.get(_owner(sequence))
        if parked is None or parked.prompt_key != sequence.prompt_key:
            return 0
        prompt_tail = len(sequence.prompt_ids) % self.page_size  # these tokens fill the start of its first own page
        reached = len(parked.pages) * self.page_size - prompt_tail
        common = common_length(parked.ids[:reached], sequence.after_prompt[:-1])
        for placed in (*sequence.earlier_pictures, *parked.pictures):  # only the same picture serves, and only whole
            if placed.stop > common or (placed in parked.pictures) != (placed in sequence.earlier_pictures):
                common = min(common, placed.start)
        return 0 if self._recurrent and common < len(parked.ids) else common

    def _start(self, sequence: Sequence, reused: int) -> Row:
        """Give the sequence its pages and a slot, and add it to the running rows."""
        shared = self._shared_pages(sequence)
        own: list[int] = []
        state = None
        if reused:
            parked = self._parked.pop(_owner(sequence))
            kept = self.pages_for(len(sequence.prompt_ids) + reused) - shared
            own = parked.pages[:kept]
            state = parked.state
            self._free(parked.pages[kept:])
        else:
            self._unpark(_owner(sequence))
        prompt = self._prompts.get(sequence.prompt_key)
        if prompt is None:
            pages = self._take(self.pages_for(len(sequence.prompt_ids)))
            prompt = CachedPrompt(
                sequence.prompt_key, sequence.prompt_ids, sequence.prompt_pictures, pages, self._take_state()
            )
            self._prompts[sequence.prompt_key] = prompt
        prompt.rows += 1
        own += self._take(self.pages_for(sequence.length) - shared - len(own))
        page_table = prompt.pages[:shared] + own
        state = self._take_state() if state is None else state
        row = Row(sequence, prompt, page_table, shared, reused, slot=self._free_slots.pop(), state=state)
        self.running.append(row)
        return row

    def _stop(self, row: Row, *, park: bool) -> None:
        """Free the row's slot, and park or free its own pages."""
        sequence = row.sequence
        own = row.page_table[row.shared :]
        row.prompt.rows -= 1
        self._free_slots.append(row.slot)
        if park and own:
            self._unpark(_owner(sequence))  # an agent may take two turns at once
            cached = sequence.after_prompt[:-1]
            parked = _Parked(sequence.prompt_key, cached, sequence.earlier_pictures, own, row.state)
            self._parked[_owner(sequence)] = parked
        else:
            self._free(own)
            self._free_state(row.state)

    def _unpark(self, owner: Hashable) -> None:
        """Free whatever is parked for this owner."""
        if parked := self._parked.pop(owner, None):
            self._free(parked.pages)
            self._free_state(parked.state)

    def _available(self) -> int:
        """Return the number of pages that no running row uses."""
        idle = sum(len(prompt.pages) for prompt in self._prompts.values() if not prompt.rows)
        parked_pages = sum(len(parked.pages) for parked in self._parked.values())
        return len(self._free_pages) + idle + parked_pages

    def _take(self, count: int) -> list[int]:
        while len(self._free_pages) < count:
            self._evict()
        return [heapq.heappop(self._free_pages) for _ in range(count)]

    def _take_state(self) -> int:
        if not self._recurrent:
            return SCRATCH_STATE
        while not self._free_states:
            self._evict()
        return heapq.heappop(self._free_states)

    def _evict(self) -> None:
        """Free a prompt that nobody runs on or is parked on, or else the last page of whoever was parked first."""
        awaited = {parked.prompt_key for parked in self._parked.values()}
        idle = (key for key, prompt in self._prompts.items() if not prompt.rows and key not in awaited)
        key = next(idle, None)
        if key is not None:
            prompt = self._prompts.pop(key)
            self._free(prompt.pages)
            self._free_state(prompt.state)
            return
        owner, parked = next(iter(self._parked.items()))
        self._free([parked.pages.pop()])
        if self._recurrent or not parked.pages:  # a state is of no use without all its pages
            self._unpark(owner)

    def _free_state(self, state: int) -> None:
        if state != SCRATCH_STATE:
            heapq.heappush(self._free_states, state)

    def _free(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free_pages, page)


def _owner(sequence: Sequence) -> Hashable:
    """Return the key under which the sequence's pages are parked."""
    return sequence if sequence.episode is None else sequence.episode
