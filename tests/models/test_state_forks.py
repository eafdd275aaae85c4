"""The plan by which recurrent layers run over a prefix tree, tried with a mixer whose results are exact."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from headway.models.prefix_tree import PrefixTree
from headway.models.state_forks import StateForks


class Hash:
    """Its output is a hash of all the tokens so far."""

    def __init__(self):
        self.calls = []

    def __call__(self, hidden, state):
        self.calls.append(tuple(hidden.shape[:2]))
        value = state.get(("recurrent", 0), torch.zeros_like(hidden[:, 0]))
        outputs = []
        for token in hidden.unbind(1):
            value = (31 * value + token + 1) % 1_000_003
            outputs.append(value)
        return torch.stack(outputs, 1), {("recurrent", 0): value}


def run(sequences, wanted=()):
    tree, mixer = PrefixTree.of([np.array(s, np.int32) for s in sequences]), Hash()
    forks = StateForks(tree.branches, torch.device("cpu"), {int(tree.paths[n][-1]) for n in wanted})
    output, states = forks.run(mixer, torch.tensor(tree.ids).long()[None, :, None], {})
    return tree, output[0], states, mixer.calls


STRETCHES = st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 5, 40, 90]))


@given(st.lists(st.tuples(st.lists(STRETCHES, min_size=1, max_size=4), st.booleans()), min_size=1, max_size=12))
def test_each_sequence_gets_the_outputs_and_the_state_that_it_would_get_alone(cases):
    sequences = [[token for token, count in stretches for _ in range(count)] for stretches, _ in cases]
    wanted = [number for number, (_, is_wanted) in enumerate(cases) if is_wanted]
    tree, output, states, calls = run(sequences, wanted)
    for number, (sequence, path) in enumerate(zip(sequences, tree.paths, strict=True)):
        alone, state = Hash()(torch.tensor(sequence)[None, :, None], {})
        assert torch.equal(output[path], alone[0])
        assert number not in wanted or torch.equal(states[path[-1]]["recurrent", 0], state["recurrent", 0])
    assert wanted or min(time for _, time in calls) >= 2  # a mixer has no gradient for a single token


def test_a_system_prompt_and_each_groups_prompt_run_once_and_all_replies_in_one_batch():
    prompts = [[1] * 100 + [group] * 50 for group in (2, 3)]
    replies = [[4, 4, 5, 5], [4, 4, 6], [7], [8, 8]]  # what two of them share is too short to be worth a call
    *_, calls = run([prompt + reply for prompt in prompts for reply in replies])
    assert calls == [(1, 100), (2, 50), (8, 4)]
