import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from headway.config.tables import Sampling
from headway.inference.builtin import engine, scheduler, token_sampler
from kit import models
from kit.local import Local, group

PROMPTS = [list(range(5, 22)), [9], [70, 80, 90, 100], [4] * 40, [200, 3]]
MANY_ENDS = range(0, 262, 7)


def ids_of(groups):
    return [[r.ids.tolist() for r in replies] for replies in groups]


@pytest.fixture(scope="module")
def local(tiny):
    return Local(tiny()).perturb()


@pytest.mark.parametrize("rows", [1, 3, 4, 9])
def test_a_reply_does_not_depend_on_its_batch(tiny, local, rows):
    together = ids_of(local.sample(PROMPTS, eos=MANY_ENDS))
    assert len({len(ids) for replies in together for ids in replies}) > 4  # so rows do leave and join
    assert (
        ids_of(Local(tiny()).perturb().limit(sampling_rows=rows).sample(PROMPTS[::-1], eos=MANY_ENDS)) == together[::-1]
    )


def test_the_plain_sampler_draws_the_same_tokens(tiny, local):
    plain = Local(tiny(), fast_path=False).perturb()
    assert ids_of(plain.sample(PROMPTS, eos=MANY_ENDS)) == ids_of(local.sample(PROMPTS, eos=MANY_ENDS))


def test_tokens_follow_their_distribution():
    weights = torch.tensor([0.0, 0.5, 0.0, 0.25, 0.125, 0.0, 0.125])
    randoms = torch.from_numpy(token_sampler.uniforms(list(range(200)) * 200, np.arange(40_000) // 200))
    shares = token_sampler.pick(weights.expand(40_000, -1), randoms).bincount(minlength=7) / 40_000
    torch.testing.assert_close(shares, weights, atol=0.01, rtol=0)
    assert not shares[weights == 0].any()


@pytest.mark.parametrize("options", [{"top_k": 5}, {"top_p": 0.3}, {"top_k": 20, "top_p": 0.5, "temperature": 0.7}])
def test_truncation_keeps_the_tokens_that_transformers_keeps(tiny, options):
    scores = transformers.AutoModelForCausalLM.from_pretrained(tiny())(torch.tensor([PROMPTS[0]])).logits[:, -1]
    scores = scores / options.get("temperature", 1)
    scores = transformers.TopKLogitsWarper(options.get("top_k", 999))(None, scores)
    scores = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)
    (replies,) = Local(tiny()).sample(PROMPTS[:1], count=500, max_new_tokens=1, **options)
    assert {r.ids[0] for r in replies} == set(scores[0].isfinite().nonzero().flatten().tolist())


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_replies_are_those_of_generate(tiny, penalty):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    expected = model.generate(torch.tensor([PROMPTS[3]]), max_new_tokens=40, repetition_penalty=penalty)[0, 40:]
    options = {"max_new_tokens": 40, "repetition_penalty": penalty}
    assert ids_of(Local(tiny()).sample(PROMPTS[3:4], 1, greedy=True, **options)) == [[expected.tolist()]]


@given(st.integers(0, 999), st.sampled_from([0.1, 1, 4, 30]), st.floats(0.01, 0.999))
def test_top_p_keeps_what_sorting_would(seed, spread, top_p):
    logits = spread * torch.randn(4, 3000, generator=torch.Generator().manual_seed(seed))
    probabilities = logits.softmax(-1)
    kept = token_sampler.truncate(probabilities, Sampling(top_p=top_p)).double()
    least = kept.masked_fill(kept == 0, 2).amin(-1, keepdim=True)
    assert torch.equal(kept > 0, probabilities >= least)
    assert (kept.sum(-1) >= top_p - 1e-5).all()
    assert (kept.masked_fill(kept == least, 0).sum(-1) < top_p + 1e-5).all()


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "top_p": 0.9, "stop": ["zz", "Q"]}], ids=str)
@pytest.mark.parametrize("burst", [1, 16])
def test_bursts_and_preemption_change_no_token(tiny, local, monkeypatch, burst, options):
    options = options | {"eos": [0, 7], "max_new_tokens": 100}
    roomy = local.sample(PROMPTS, **options)
    monkeypatch.setitem(engine.BURST, "cpu", burst)
    monkeypatch.setattr(scheduler, "_HEADROOM", 0)
    stopped, stop = [], scheduler.Scheduler._stop
    monkeypatch.setattr(scheduler.Scheduler, "_stop", lambda *x, park: (stopped.append(park), stop(*x, park=park)))
    tight = Local(tiny()).perturb().limit(cache_tokens=300).sample(PROMPTS, **options)
    assert sum(stopped) > 1  # only a preempted row is parked
    assert ids_of(tight) == ids_of(roomy)
    for ours, theirs in zip(sum(tight, []), sum(roomy, []), strict=True):  # noqa: RUF017
        assert ours.finish == theirs.finish
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


def test_a_stop_string_ends_a_reply_across_tokens(local):
    decode = models.tokenizer().decode
    for whole in ids_of(local.sample(PROMPTS[:1], count=30, eos=()))[0]:
        if (stop := decode(whole[4:6])).isascii() and stop not in decode(whole[:5]):
            break
    stopped = [r for r in local.sample(PROMPTS[:1], count=30, eos=(), stop=[stop])[0] if r.finish == "stop"]
    assert whole[:6] in [r.ids.tolist() for r in stopped]


def test_nothing_stale_outlives_an_update(tiny):
    used, fresh = Local(tiny()), Local(tiny()).perturb()
    used.sample(PROMPTS)
    for mine, theirs in zip(used.perturb().sample(PROMPTS), fresh.sample(PROMPTS), strict=True):
        assert [r.logprobs.tolist() for r in mine] == [r.logprobs.tolist() for r in theirs]


@pytest.mark.parametrize("fast", [True, False])
def test_temperature_is_shared_and_hidden_defaults_are_ignored(tmp_path, fast):
    model = models.write(tmp_path)
    transformers.GenerationConfig(do_sample=True, top_k=1, repetition_penalty=3.0).save_pretrained(model)
    local = Local(model, fast_path=fast, sampling={"temperature": 0.7}).perturb()
    (replies,) = local.sample(PROMPTS[:1], count=8)
    assert len({r.ids[0] for r in replies}) > 1
    assert local.teach([group(PROMPTS[0], replies, list(range(8)))])[0]["sampler_gap"] < 1e-4


def test_the_trained_ids_are_the_sampled_ones(local):
    tokenizer = models.tokenizer()
    (replies,) = local.sample(PROMPTS[:1], count=8)
    assert any(tokenizer(tokenizer.decode(r.ids))["input_ids"] != r.ids.tolist() for r in replies)
    local.teach([group(PROMPTS[0], replies, [0, 1] * 4)])
    assert [item.ids.tolist() for item in local.items] == [r.ids.tolist() for r in replies]


def test_logits_that_are_not_finite_are_refused(tiny):
    broken = Local(tiny()).perturb(np.inf)
    with pytest.raises(AssertionError, match="logits were not finite"):
        broken.sample(PROMPTS)
