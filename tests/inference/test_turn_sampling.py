"""Turns join a running batch, and resume from the keys and values of the turns before them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headway.types import Segment
from kit.local import Local, assert_same_gradient, group, reply
from kit.turns import play


@pytest.mark.parametrize("limits", [{"cache_tokens": 9999}, {"sampling_rows": 2}, {"cache_tokens": 1}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mamba"])
@torch.no_grad()
def test_every_turns_logprobs_are_the_models_own(tiny, kind, limits):
    model = Local(tiny(kind), fast_path=False).perturb().learner.policy.model
    for context, said in play(Local(tiny(kind)).perturb().limit(**limits)):
        logits = model(torch.tensor([[*context, *said.ids]])).logits[0, len(context) - 1 : -1]
        np.testing.assert_allclose(said.logprobs, logits.log_softmax(-1)[range(len(said.ids)), said.ids], atol=3e-4)


def test_no_token_is_computed_twice(tiny):
    local, seen = Local(tiny()), []
    local.learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, x, y: seen.append(x[0].numel()))
    last_turns = play(local)[2::3]
    after_prompts = sum(len(context) + len(said.ids) - 1 for context, said in last_turns) - (3 * 5 + 2 * 25)
    assert sum(seen) == 25 + after_prompts  # the shorter prompt begins the longer


def test_parked_keys_do_not_outlive_an_update(tiny):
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
    forked = replace(
        reply([7, 8, 9, 20, 21, 22, 23], [1, 0, 1, 0, 0, 1, 1]), segments=(Segment(3, True), Segment(4, False))
    )
    low = 0.0 if algorithm == "ppo" else -1.0
    together = local.teach([group([4, 5], [forked, reply([])], [1.0, low])])[1]
    first = group([4, 5], [reply([7, 8, 9], [1, 0, 1]), reply([])], [1.0, low])
    assert_same_gradient(together, local.teach([first, group([20, 21], [reply([22, 23]), reply([])], [1.0, low])])[1])
