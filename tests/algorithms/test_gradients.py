"""From scored groups to gradients, through the real teacher and learner."""

from dataclasses import replace

import bitsandbytes
import numpy as np
import pytest
import torch
import transformers

from headway import protocol
from headway.algorithms.registry import presets
from kit import models
from kit.local import Local, assert_same_gradient, group, reply, uneven_groups

RECIPES = {name: {"algorithm": name} for name in presets()} | {
    "kl in the loss": {"kl": {"coef": 0.5}},
    "kl in the reward": {"algorithm": "ppo", "kl": {"coef": 0.5}},
    "entropy": {"algorithm": {"entropy_bonus": 0.1}},
    "epochs": {"algorithm": {"name": "gspo", "epochs": 2, "minibatches": 2}},
}


def same_weights(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_gradient_does_not_depend_on_the_split(tiny, recipe):
    local = Local(tiny(), **RECIPES[recipe]).perturb()
    start = local.state
    metrics, whole = local.teach(uneven_groups())
    for tokens in (1, 30):
        local.state = start
        split_metrics, split = local.limit(micro_batch_tokens=tokens).teach(uneven_groups())
        assert len(local.requests[-1].batches) > 1
        assert_same_gradient(split, whole)
        assert split_metrics["loss"] == pytest.approx(metrics["loss"], abs=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_empty_and_wholly_masked_steps_are_harmless(tiny, recipe):
    local = Local(tiny(), **RECIPES[recipe]).perturb()
    before = local.weights()
    for replies, rewards in (
        ([reply([]), reply([])], [0.0, 1.0]),
        ([reply([5, 6], [0, 0]), reply([7], [0])], [0.0, 1.0]),
        ([reply([5]), reply([6])], [None, None]),
    ):
        assert local.teach([group([4], replies, rewards)], lr=0.1)[0]["loss"] == 0
    assert same_weights(local.weights(), before)


def test_a_failed_reward_is_outside_the_baseline_and_the_loss(tiny):
    local, replies = Local(tiny()).perturb(), [reply([5, 6]), reply([7]), reply([8, 9, 10])]
    without = local.teach([group([4], replies[:2], [1.0, 3.0])])[1]
    assert_same_gradient(local.teach([group([4], replies, [1.0, 3.0, None])])[1], without)
    assert_same_gradient(local.teach([group([4], replies, [11.0, 13.0, None])])[1], without)


def test_a_tied_group_costs_nothing_but_counts_in_the_mean(tiny):
    local, replies = Local(tiny()).perturb(), [reply([5, 6]), reply([7, 8])]
    alone = local.teach([group([4], replies, [0.0, 1.0])])[1]
    both = local.teach([group([4], replies, [0.0, 1.0]), group([9], replies, [0.35, 0.35])])[1]
    assert len(local.items) == 2
    assert_same_gradient({name: 2 * gradient for name, gradient in both.items()}, alone)


@pytest.mark.parametrize("fast", [True, False])
def test_the_final_eos_is_trained_whatever_the_pad_id(tiny, fast):
    groups = [group([4, 0, 4], [reply([5, 0]), reply([7, 8, 9, 0])], [0.0, 1.0])]
    local = Local(tiny(), fast_path=fast).perturb()
    gradient = local.teach(groups)[1]
    assert [(item.ids[-1], item.loss_mask[-1]) for item in local.items] == [(0, True)] * 2
    local.learner.policy.model.config.pad_token_id = 8
    assert_same_gradient(local.teach(groups)[1], gradient)


def test_dropout_is_off(tiny):
    local = Local(tiny("gpt2"), algorithm={"name": "gspo", "epochs": 2}).perturb()  # its dropout is 0.5
    first, second = local.teach(uneven_groups()), local.teach(uneven_groups())
    assert first[0]["clip_fraction"] == 0  # even at GSPO's 3e-4
    assert same_weights(first[1], second[1])


def test_tool_tokens_get_no_credit_and_do_not_discount(tiny):
    local, found = Local(tiny(), algorithm={"name": "ppo", "gamma": 0.9, "whiten": False}), []
    for tool in (1, 9):  # the value head starts at 0, so values are fixed
        episode = reply([5, 6, *[7] * tool, 8, 9], [1, 1, *[0] * tool, 1, 0])
        local.teach([group([4], [episode], [1.0])])
        found.append(local.items[0].advantages.tolist())
    assert found[0] == found[1] == pytest.approx([0.855**2, 0.855, 1.0])


def test_the_overlong_filter_masks_a_reply_but_keeps_it_in_the_baseline(tiny):
    local = Local(tiny(), algorithm={"overlong_filter": True})
    local.teach([group([4], [reply([5]), reply([6, 7], finish="length")], [1.0, 0.0])])
    assert [(item.ids.tolist(), item.advantages.tolist()) for item in local.items] == [([5], [0.5])]


def test_rewards_are_clipped_then_scaled_and_may_belong_to_tokens(tiny):
    algorithm = {"name": "reinforce++", "whiten": False, "reward_clip": 4, "reward_scale": 2}
    local, given = Local(tiny(), algorithm=algorithm), group([4], [reply([5, 6, 7]), reply([8])], [3.0, 100.0])
    given.scores[0] = replace(given.scores[0], per_token=np.array([2.0, 0.0, 0.5]))
    local.teach([given])
    assert [item.advantages.tolist() for item in local.items] == [[1.5, 0.5, 0.5], [2.0]]


@pytest.mark.parametrize(
    "trained", [{}, {"lora": {"rank": 0}}, {"lora": {"rank": 0}, "train_layers": 1}, {"train_layers": 1}], ids=str
)
def test_the_reference_is_the_starting_model_and_is_charged_in_the_reward(tiny, trained):
    local = Local(tiny(), algorithm={"name": "reinforce++", "whiten": False}, kl={"coef": 0.1}, **trained).perturb()
    if "train_layers" in trained:
        assert not any("layers.0" in name or "embed" in name for name in local.learner.parameters)
    assert (local.learner.policy._frozen or {}).keys() <= local.learner.policy.trained.keys()
    local.teach([group([4, 5], [reply([6, 7, 8])], [1.0])])
    (item,) = local.items
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tiny())(torch.tensor([[4, 5, 6, 7]])).logits
    np.testing.assert_allclose(item.ref_logprobs, logits[0, 1:].log_softmax(-1)[range(3), [6, 7, 8]], atol=1e-4)
    gaps = item.old_logprobs - item.ref_logprobs
    assert abs(gaps).min() > 1e-3
    np.testing.assert_allclose(item.advantages, [1 - 0.1 * gaps[t:].sum() for t in range(3)], atol=1e-5)


@pytest.mark.parametrize("separate", [False, True])
def test_the_critic_learns_alone_during_its_head_start(tiny, separate):
    critic = {"head_start": 30, "clip": 0} | ({"model": tiny("qwen2")} if separate else {})
    local = Local(tiny(), algorithm={"name": "ppo", "lam": 1.0}, critic=critic)
    before = {name: weight for name, weight in local.weights().items() if name.startswith("policy.")}
    lines = [local.teach(uneven_groups(), lr=1e-2)[0] for _ in range(30)]
    assert lines[0]["explained_variance"] == 0
    assert lines[-1]["explained_variance"] > 0.5
    assert same_weights(before, local.weights())
    local.teach(uneven_groups(), lr=1e-2)
    assert not same_weights(before, local.weights())


def test_minibatches_cover_each_episode_once_an_epoch(tiny):
    local = Local(tiny(), algorithm={"name": "ppo", "epochs": 2, "minibatches": 3})
    assert local.teach(uneven_groups(), lr=0.05)[0]["clip_fraction"] > 0
    updates = [request for request in local.requests if isinstance(request, protocol.Update)]
    for epoch in (updates[:3], updates[3:]):
        seen = [item.ids.tolist() for update in epoch for batch in update.batches for item in batch]
        assert sorted(seen) == sorted(r.ids.tolist() for g in uneven_groups() for r in g.completions if len(r.ids))


def test_grad_norm_is_reported_before_clipping(tiny):
    metrics, gradient = Local(tiny(), optimizer={"max_grad_norm": 1e-3}).perturb().teach(uneven_groups())
    norm = torch.cat([part.flatten() for part in gradient.values()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert norm > 1e-2


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny, dtype):
    local = Local(tiny(), dtype=dtype).perturb()
    before = local.weights()
    with next(iter(local.learner.parameters.values())).register_hook(lambda gradient: gradient * torch.nan):
        assert local.teach(uneven_groups(), lr=0.1)[0]["skipped_updates"] == 1
    assert local.teach([group([4], [reply([5]), reply([6])], [2e38, 0.0])], lr=0.1)[0]["skipped_updates"] == 1
    assert same_weights(before, local.weights())
    assert local.teach(uneven_groups(), lr=0.1)[0]["updates"] == 1


def test_float16_lowers_its_loss_scale_and_redoes_the_update(tiny):
    local = Local(tiny(), dtype="float16").perturb()
    before = local.learner._optimizer.loss_scale
    assert local.teach([group([4], [reply([5]), reply([6])], [1000.0, 0.0])], lr=0.1)[0]["updates"] == 1
    assert 1 <= local.learner._optimizer.loss_scale < before


def test_lora_trains_over_a_4_bit_base_without_a_second_copy(tmp_path):
    local = Local(models.write(tmp_path, hidden_size=64, intermediate_size=128), quantize="4bit")
    assert local.loaded.shared
    assert not local.limits.merge
    assert local.learner.policy.model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    whole = Local(local.config.model, fast_path=False)
    for packed, full in zip(*(x.learner.policy.model.modules() for x in (local, whole)), strict=True):
        if isinstance(packed, bitsandbytes.nn.Linear4bit):
            full.weight.data = bitsandbytes.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
    assert_same_gradient(local.teach(uneven_groups())[1], whole.teach(uneven_groups())[1])
    shares = []
    for step in range(20):
        (replies,) = local.sample([[4, 5 + step]], count=32)
        rewards = [float((r.ids < 68).mean()) for r in replies]
        assert local.teach([group([4, 5 + step], replies, rewards)], lr=1e-2)[0]["sampler_gap"] < 0.05
        shares.append(np.mean(rewards))
    assert shares[-1] > shares[0] + 0.15
