"""Turns join a running batch, and resume from the keys and values of the turns before them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headway.core.protocol import Advance, Turn
from headway.core.types import Part
from kit.local import Local, assert_same_gradient, group, reply


def advance(local, turns, anew=False):
    options = {"sampling": local.config.sampling, "eos_ids": frozenset(range(0, 262, 9)), "limits": local.limits}
    return local.answer(Advance(turns=turns, ended=[], anew=anew, longest=1, greedy=False, **options))


def play(local, episodes=5, turns=3):
    """Each episode's next turn is sent as soon as its last is back. Return every turn's context and reply."""
    random, played = np.random.default_rng(0), {}
    results = {
        (n, t): random.integers(3, 250, 1 + 7 * n + 30 * t).tolist() for n in range(episodes) for t in range(turns)
    }
    prompts, earlier = [np.arange(5, 10 + 20 * (n % 2), dtype=np.int32) for n in range(episodes)], [[]] * episodes

    def turn(n, t):
        played[n, t] = [*prompts[n], *earlier[n]]
        fields = {"seed": 10 * n + t, "max_new_tokens": 12, "stop": []}
        return {10 * n + t: Turn(episode=n, prompt_ids=prompts[n], earlier=np.array(earlier[n], np.int32), **fields)}

    new, replies = {number: made for n in range(episodes) for number, made in turn(n, 0).items()}, {}
    while len(replies) < episodes * turns:
        finished, new = advance(local, new), {}
        for number, said in finished.items():
            n, t = divmod(number, 10)
            replies[n, t], earlier[n] = said, [*earlier[n], *said.ids, *results[n, t]]
            new |= turn(n, t + 1) if t + 1 < turns else {}
    return [(played[key], replies[key]) for key in sorted(played)]


@pytest.mark.parametrize("rows", [64, 2])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mamba"])
@torch.no_grad()
def test_every_turns_logprobs_are_the_models_own(tiny, kind, rows):
    model = Local(tiny(kind), fast_path=False).perturb().learner.policy.model
    for context, said in play(Local(tiny(kind)).perturb().limit(sampling_rows=rows)):
        logits = model(torch.tensor([[*context, *said.ids]])).logits[0, len(context) - 1 : -1]
        np.testing.assert_allclose(said.logprobs, logits.log_softmax(-1)[range(len(said.ids)), said.ids], atol=3e-4)


def test_no_token_is_computed_twice(tiny):
    local, seen = Local(tiny()), []
    local.learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, x, y: seen.append(x[0].numel()))
    last_turns = play(local)[2::3]
    after_prompts = sum(len(context) + len(said.ids) - 1 for context, said in last_turns) - (3 * 5 + 2 * 25)
    assert sum(seen) == 5 + 25 + after_prompts


def test_trap_4_parked_keys_do_not_outlive_an_update(tiny):
    used, fresh = Local(tiny()), Local(tiny())
    play(used)
    for local in (used, fresh):
        local.teach([group([4], [reply([5]), reply([6])], [0.0, 1.0])], lr=0.05)
    for (_, ours), (_, theirs) in zip(play(used), play(fresh), strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_an_episode_of_several_sequences_trains_each_in_its_own_context(tiny, algorithm):
    """With token-mean loss and equal advantages, it must equal the same sequences given as separate episodes."""
    local = Local(tiny(), algorithm={"name": algorithm, "whiten": False, "lam": 1.0}, kl={"coef": 1e-9}).perturb()
    forked = replace(reply([7, 8, 9, 20, 21, 22, 23], [1, 0, 1, 0, 0, 1, 1]), parts=(Part(3, True), Part(4, False)))
    low = 0.0 if algorithm == "ppo" else -1.0
    together = local.teach([group([4, 5], [forked, reply([])], [1.0, low])])[1]
    first = group([4, 5], [reply([7, 8, 9], [1, 0, 1]), reply([])], [1.0, low])
    assert_same_gradient(together, local.teach([first, group([20, 21], [reply([22, 23]), reply([])], [1.0, low])])[1])
