"""The scheduler, against a model of the cache in which each slot remembers what was written to it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.inference.builtin.scheduler import SCRATCH_PAGE, SCRATCH_STATE, Scheduler
from headway.inference.builtin.sequence import Sequence

PAGE = 4


class Cache:
    """A slot holds the whole context of its token, since that is what real keys and values depend on."""

    def __init__(self, recurrent):
        self.slots = {}
        self.states = {} if recurrent else None

    def advance(self, state, context, start):
        """A state is all the tokens that went into it."""
        if self.states is not None:
            assert state != SCRATCH_STATE
            self.states[state] = (self.states[state] if start else []) + context[start:]

    def write(self, page_table, context, positions):
        for position in positions:
            assert page_table[position // PAGE] != SCRATCH_PAGE
            self.slots[page_table[position // PAGE], position % PAGE] = context[: position + 1]

    def prefill(self, row):
        prompt, context = row.prompt, row.sequence.context
        if prompt.last is None:
            self.write(prompt.pages, context, range(len(prompt.ids)))
            self.advance(prompt.state, prompt.ids.tolist(), 0)
            prompt.last = "prefilled"
        if self.states is not None and not row.reused:
            self.states[row.state] = self.states[prompt.state]
        self.advance(row.state, context, len(prompt.ids) + row.reused)
        for offset in range(0 if row.reused else len(prompt.ids) % PAGE):
            self.slots[row.page_table[row.shared], offset] = self.slots[prompt.pages[-1], offset]
        self.write(row.page_table, context, range(len(prompt.ids) + row.reused, len(context)))

    def assert_holds(self, row):
        context = row.sequence.context
        assert self.states is None or self.states[row.state] == context[:-1]
        for position in range(len(context) - 1):
            assert self.slots[row.page_table[position // PAGE], position % PAGE] == context[: position + 1]


EPISODES = st.tuples(st.integers(1, 13), st.lists(st.integers(1, 14), min_size=1, max_size=3), st.booleans())


@pytest.mark.parametrize("recurrent", [False, True])
@given(st.lists(EPISODES, min_size=1, max_size=9), st.integers(0, 25), st.integers(1, 6), st.sampled_from([1, 5]))
def test_every_row_reads_its_own_context_and_all_finish_in_any_cache(recurrent, episodes, spare_pages, rows, burst):
    """An episode is its prompt's length, its turns' lengths, and whether it rewrites its history between them."""
    scheduler = Scheduler(page_size=PAGE, max_rows=rows, prefill_tokens=20, recurrent=recurrent)
    scheduler.grow_states(2 * rows + 1)
    cache, tokens = Cache(recurrent), iter(range(9999))
    longest = max(prompt + sum(turns) + 2 * len(turns) for prompt, turns, _ in episodes)
    scheduler.grow(scheduler.pages_for(longest) + 2 + spare_pages)
    turns_left = [list(turns) for _, turns, _ in episodes]

    def next_turn(number, earlier):
        prompt = np.full(episodes[number][0], episodes[number][0], np.int32)
        scheduler.add([Sequence(prompt, 0, turns_left[number].pop(), episode=number, earlier=earlier)])

    for number in range(len(episodes)):
        next_turn(number, [])
    for _ in range(2000):
        if not (scheduler.waiting or scheduler.running):
            break
        admitted = scheduler.admit()
        for row in admitted:
            cache.prefill(row)
            row.sequence.ids.append(next(tokens))
        for row in [] if admitted else scheduler.make_room(burst):
            for _ in range(min(burst, row.sequence.remaining)):
                cache.write(row.page_table, row.sequence.context, [row.sequence.length - 1])
                cache.advance(row.state, row.sequence.context, row.sequence.length - 1)
                row.sequence.ids.append(next(tokens))
        for row in scheduler.running:
            cache.assert_holds(row)
            row.sequence.finish = None if row.sequence.remaining else "length"
        assert len({row.slot for row in scheduler.running}) == len(scheduler.running) <= rows
        finished = [row.sequence for row in scheduler.running if row.sequence.finish]
        scheduler.retire()
        for sequence in finished:
            history = sequence.after_prompt[: 2 if episodes[sequence.episode][2] else None]
            if turns_left[sequence.episode]:
                next_turn(sequence.episode, [*history, next(tokens), next(tokens)])
            else:
                scheduler.forget(sequence.episode)
    assert not (scheduler.waiting or scheduler.running or any(turns_left))
    assert scheduler._available() == scheduler.pages - 1  # no page has leaked
    assert len(scheduler._free_states) == 2 * rows - recurrent * len(scheduler._prompts)  # nor has a state


def test_a_group_holds_one_copy_of_its_prompt():
    scheduler = Scheduler(page_size=PAGE, max_rows=8, prefill_tokens=999)
    scheduler.grow(100)
    scheduler.add([Sequence(np.arange(41, dtype=np.int32), seed, 3) for seed in range(8)])
    assert len(scheduler.admit()) == 8
    assert 99 - scheduler._available() == 11 + 8  # the prompt's pages, and each reply's copy of the last
