"""Whether the sampler and the learner send a token to the same experts, and what is done when they do not."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kit import families
from kit.local import Local, assert_same_gradient, group, reply

PROMPT = list(range(5, 22))
TOKENS = 40


def sample_and_learn(local):
    """Return some completions, and how many of their tokens the last layer routes otherwise in learning."""
    chosen = []
    router = local.learner.policy.model.model.layers[-1].mlp.gate
    router.register_forward_hook(lambda _, x, output: chosen.append(output[-1].sort().values))
    (completions,) = local.sample([PROMPT], count=8, eos=(), max_new_tokens=TOKENS)
    in_sampling = torch.stack(chosen[1:], dim=1)  # [completions, tokens, experts]
    apart = 0
    for completion, sampled in zip(completions, in_sampling, strict=True):
        local.teach([group(PROMPT, [completion, reply(completion.ids[:1])], [0.0, 1.0])])
        apart += int((chosen[-1][len(PROMPT) :] != sampled).any(-1).sum())
    return completions, apart


def test_in_float32_they_route_every_token_alike(tiny):
    assert sample_and_learn(Local(tiny("qwen3_moe")).perturb())[1] == 0


def test_in_bfloat16_the_gap_is_measured_and_the_importance_weight_corrects_for_it(tiny):
    given = {"dtype": "bfloat16", "algorithm": {"epochs": 2}}
    local = Local(tiny("qwen3_moe"), **given).perturb()
    completions, apart = sample_and_learn(local)
    assert apart > 0
    groups = [group(PROMPT, completions, list(range(8)))]
    metrics, gradient = local.teach(groups)
    samples = local.items
    gaps = [sample.old_logprobs - sample.sampler_logprobs for sample in samples]
    assert metrics["sampler_gap"] == pytest.approx(np.abs(np.concatenate(gaps)).mean(), rel=1e-3)

    weighted = [
        replace(sample, advantages=sample.advantages * np.minimum(np.exp(gap), 2), sampler_logprobs=None)
        for sample, gap in zip(samples, gaps, strict=True)
    ]
    assert_same_gradient(gradient, families.gradient(local, weighted), 0.01)
    with pytest.raises(AssertionError):
        unweighted = [replace(sample, sampler_logprobs=None) for sample in samples]
        assert_same_gradient(gradient, families.gradient(local, unweighted), 0.01)
