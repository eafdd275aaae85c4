"""A tiny model of each family gives what plain transformers gives, in float32. This writes the manual's table."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from headway import protocol
from headway.models import vision
from headway.models.anatomy import encoder_blocks, encoder_parameters
from headway.picture import shifted
from kit import families
from kit.local import Local, assert_same_gradient

HYBRIDS = ["qwen3_5_text", "lfm2", "nemotron_h"]


def count_calls(module, size=lambda inputs: 1):
    seen = []
    module.register_forward_pre_hook(lambda _, inputs: seen.append(size(inputs)))
    return seen


@pytest.mark.parametrize("family", families.FAMILIES)
def test_logprobs_and_gradients_are_those_of_transformers(tiny, family):
    kind = families.FAMILIES[family]
    for rank in (4, 0):
        local = families.learner(tiny, kind, lora={"rank": rank})
        families.assert_equals_transformers(local)
    policy = local.learner.policy
    assert ("paged_cache" in local.features) == local.loaded.shared == (not local.warnings)
    families.assert_in_the_manual(
        family,
        model_type=f"`{kind}`",
        path="fast" if local.loaded.shared else "plain",
        hybrid="yes" if policy.mixers and local.loaded.shared else "",
        experts="yes" if any("experts" in name for name in policy.trained) else "",
        pictures="yes" if policy.vision else "",
    )


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl", "gemma3", "nemotron_h"])
def test_the_plain_path_gives_the_same(tiny, kind):
    families.assert_equals_transformers(families.learner(tiny, kind, fast_path=False))


@pytest.mark.parametrize("kind", ["qwen3_5", "nemotron_h", "gemma4", "gpt_oss"])
def test_activation_checkpointing_gives_the_same(tiny, kind):
    local = families.learner(tiny, kind, lora={"rank": 0}).limit(activation_checkpointing=True)
    batch = families.samples(local)
    assert_same_gradient(families.gradient(local, batch), families.Truth(local).gradient(batch))


@pytest.mark.parametrize("kind", [*HYBRIDS, "qwen3_vl", "gemma3"])
def test_the_samplers_pass_over_a_long_prompt_serves_the_update(tiny, kind):
    local = families.learner(tiny, kind).limit(kept_tokens=400)
    batch = [
        replace(s, prompt_ids=np.append(s.prompt_ids, [9] * 30).astype(np.int32)) for s in families.samples(local)[:3]
    ]
    request = replace(families.requests(local)[0], prompt_ids=batch[0].prompt_ids)
    truth = families.Truth(local)
    assert families.sampling_errors(truth, [request], families.sample(local, [request])).max() < 2e-4
    seen = count_calls(local.learner.policy.model.get_input_embeddings(), lambda inputs: inputs[0].numel())
    kept = families.gradient(local, batch)
    assert sum(seen) < len(request.prompt_ids)
    assert_same_gradient(kept, truth.gradient(batch))
    replayed = families.gradient(local, batch)
    assert all(torch.equal(kept[name], replayed[name]) for name in kept)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_computes_a_prompts_state_once_for_its_group(tiny, kind):
    local = families.learner(tiny, kind, memory={"merge": False})
    mixer = local.learner.policy.mixers.modules[0]
    seen = count_calls(mixer.out_proj, lambda inputs: inputs[0].shape[:-1].numel())
    generations = families.requests(local, count=8, new_tokens=5)[:8]
    prompt = generations[0].prompt_ids
    completions = families.sample(local, generations)
    assert sum(seen) == len(prompt) + 8 * 4
    seen.clear()
    first = families.samples(local)[0]
    batch = [replace(first, ids=c.ids, loss_mask=c.sampled, advantages=np.ones(5)) for c in completions]
    families.gradient(local, batch)
    assert len(prompt) < sum(seen) <= len(prompt) + 8 * 4


@pytest.mark.parametrize("kind", [*HYBRIDS, "qwen3_5", "gemma3"])
def test_replies_that_are_preempted_or_wait_for_a_row_are_the_same(tiny, kind):
    local = families.learner(tiny, kind)
    generations = families.requests(local, count=3, new_tokens=60)
    roomy = families.sample(local, generations)
    tight = families.sample(local.limit(sampling_rows=3, cache_tokens=256), generations)
    assert [c.ids.tolist() for c in tight] == [c.ids.tolist() for c in roomy]
    assert families.sampling_errors(families.Truth(local), generations[:3], tight[:3]).mean() < 5e-4


@pytest.mark.parametrize("kind", [*HYBRIDS, "qwen3_5", "qwen3_vl", "gemma3"])
def test_later_turns_go_on_from_what_is_cached_unless_their_history_has_changed(tiny, kind):
    local = families.learner(tiny, kind)
    truth, has_pictures = families.Truth(local), kind in families.READS_PICTURES
    seen = count_calls(local.learner.policy.model.get_input_embeddings(), lambda inputs: inputs[0].numel())
    first = replace(families.requests(local, new_tokens=3)[0], episode=1)
    (reply,) = families.turns(local, [first])

    def after(result, seed):
        ids, placed = families.encode(local, result, *[seed] * has_pictures)
        earlier = reply.ids_without_eos.tolist()
        return replace(first, earlier=[*earlier, *ids], earlier_pictures=shifted(placed, len(earlier)))

    second = after("Result: {}. Go on.", 0)
    seen.clear()
    completions = families.turns(local, [second])
    assert seen[0] == len(second.earlier) - (len(reply.ids) - 1)
    rewritten = after("Result: {}. Go on." if has_pictures else "Result: none.", 2)
    assert not has_pictures or rewritten.earlier == second.earlier  # only the picture differs
    completions += families.turns(local, [rewritten])
    assert families.sampling_errors(truth, [second, rewritten], completions).max() < 2e-4


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_the_plain_sampler_runs_different_prompts_in_one_batch(tiny, kind):
    local = families.learner(tiny, kind)
    seen = count_calls(local.learner.policy.model.get_input_embeddings(), lambda inputs: len(inputs[0]))
    families.sample(local, families.requests(local, count=1))
    assert seen == [3] * 6


def test_a_model_that_padding_upsets_is_batched_only_with_contexts_of_one_length(tiny, monkeypatch):
    from transformers.models.mamba import modeling_mamba

    own = modeling_mamba.MambaModel.forward
    forward = functools.wraps(own)(lambda *x, **y: own(*x, **y | {"attention_mask": None}))
    monkeypatch.setattr(modeling_mamba.MambaModel, "forward", forward)
    local = families.learner(tiny, "mamba")
    assert any("left_padding is off" in warning for warning in local.warnings)
    generations = families.requests(local, count=1)
    assert (
        families.sampling_errors(families.Truth(local), generations, families.sample(local, generations)).max() < 2e-4
    )


@pytest.mark.parametrize("kind", families.READS_PICTURES)
def test_two_rows_with_the_same_text_get_their_own_logprobs_and_each_picture_is_encoded_once(tiny, kind):
    local = families.learner(tiny, kind)
    encoded = count_calls(encoder_blocks(local.learner.policy.model)[0])
    generations = families.requests(local, count=4)[:8]
    assert generations[0].prompt_ids.tolist() == generations[4].prompt_ids.tolist()
    completions = families.sample(local, generations)
    assert abs(completions[0].logprobs[0] - completions[4].logprobs[0]) > 1e-3
    batch = families.samples(local)[0:4:3]
    assert batch[0].ids.tolist() == batch[1].ids.tolist()
    one, other = families.logprobs(local, batch)
    assert np.abs(one - other).max() > 1e-3
    families.gradient(local, batch)
    assert len(encoded) == 2


def test_pictures_past_the_caches_size_are_encoded_again_with_the_same_result(tiny, monkeypatch):
    local = families.learner(tiny, "qwen3_vl")
    batch = families.samples(local)
    cached = families.logprobs(local, batch)
    monkeypatch.setattr(vision, "CACHED_BYTES", 1)
    encoded = count_calls(encoder_blocks(local.learner.policy.model)[0])
    assert all(np.array_equal(a, b) for a, b in zip(cached, families.logprobs(local, batch), strict=True))
    assert len(encoded) == 3


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_a_placeholder_that_the_model_samples_is_a_mere_token(tiny, kind):
    """It makes transformers raise, since placeholders and pictures no longer agree in number."""
    local = families.learner(tiny, kind)
    placeholder = local.learner.policy.vision.processor.token_id
    request = replace(families.requests(local)[0], earlier=[placeholder, 7, placeholder])
    (completion,) = families.sample(local, [request])
    ids = np.array([*request.earlier, *completion.ids], np.int32)
    sample = replace(families.samples(local)[0], ids=ids, loss_mask=np.arange(len(ids)) >= 3)
    np.testing.assert_allclose(families.logprobs(local, [sample])[0], completion.logprobs, atol=2e-4)


@pytest.mark.parametrize(("kind", "rank"), [("qwen3_vl", 4), ("gemma3", 0), ("idefics3", 0)])
def test_the_vision_tower_trains_only_if_asked(tiny, kind, rank):
    for trains in (False, True):
        local = families.learner(tiny, kind, lora={"rank": rank}, images={"train_encoder": trains})
        tower = {f"policy.{name}" for name in encoder_parameters(local.learner.policy.model)}
        batch = families.samples(local)
        families.sample(local, families.requests(local))
        local.perturb()  # which would leave a cached encoding stale
        ours, truth = families.gradient(local, batch), families.Truth(local).gradient(batch)
        assert bool(tower & ours.keys()) == trains and local.loaded.notices == []
    assert_same_gradient(*({name: found[name] for name in tower & truth.keys()} for found in (ours, truth)), 1e-3)


def test_an_encoding_has_the_same_bits_whether_the_sampler_or_the_learner_made_it(tiny):
    """A replay has no sampler, whose merged weights round otherwise."""
    sampled, replayed = (families.learner(tiny, "idefics3") for _ in range(2))
    families.sample(sampled.limit(merge=True), families.requests(sampled))
    ours, again = (families.gradient(local, families.samples(local)) for local in (sampled, replayed))
    assert all(torch.equal(ours[name], again[name]) for name in ours)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("gemma3", {"two_way_argument": None}), ("qwen3_vl", {"position_offset": lambda pictures: 0})],
    ids=["causal within a picture", "wrong positions after it"],
)
def test_a_model_whose_pictures_come_out_wrong_is_refused(tiny, monkeypatch, kind, fault):
    generations = families.requests(families.learner(tiny, kind))
    own = vision.Vision.__init__
    monkeypatch.setattr(vision.Vision, "__init__", lambda self, *x: own(self, *x) or vars(self).update(fault))
    local = Local(tiny(kind), pictures=True)
    request = protocol.Sample(generations=generations, sampling=local.config.sampling, eos_ids={0}, limits=local.limits)
    refusal = local.host.answer(request)
    assert refusal.cause == "input" and "with a trial picture its log-probs are off by" in refusal.message
