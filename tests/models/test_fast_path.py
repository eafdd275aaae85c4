"""The fast path equals the plain one, and both equal the model run in the ordinary way."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from headway.models import head
from kit import models
from kit.local import Local, assert_same_gradient, group, reply, uneven_groups
from kit.models import VOCABULARY

FAST = ["llama", "qwen2", "qwen3", "gpt2", "gemma2", "mistral"]
FALLBACK = {"bloom": "plain path", "mamba": "plain path"}
PROMPTS = [list(range(5, 22)), [9], [70, 80, 90, 100]]


def own_logprobs(local, prompt, ids, temperature=1.0):
    """With none of our code: one sequence, the model's own attention and its own logits."""
    assert not local.loaded.shared
    logits = local.learner.policy.model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)]


def own_gradient(local, groups, temperature=1.0):
    tokens, loss = sum(len(r.ids) for g in groups for r in g.completions), 0
    for g in groups:
        rewards = np.array([score.total for score in g.scores])
        for r, advantage in zip(g.completions, rewards - rewards.mean(), strict=True):
            loss = loss - advantage * own_logprobs(local, g.task.prompt_ids, r.ids, temperature).sum() / tokens
    parameters = local.learner.parameters
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "weights"])
@pytest.mark.parametrize("kind", [*FAST, *FALLBACK])
def test_gradient_is_the_models_own(tiny, kind, rank):
    given = {"lora": {"rank": rank}, "algorithm": {"importance_cap": 0}}
    ours, plain = Local(tiny(kind), **given).perturb(), Local(tiny(kind), fast_path=False, **given).perturb()
    assert ours.loaded.shared == (kind in FAST)
    assert kind in FAST or FALLBACK[kind] in " ".join(ours.warnings)
    assert not ours.loaded.notices and len(ours.warnings) == (kind not in FAST)
    truth = own_gradient(plain, uneven_groups())
    assert_same_gradient(ours.teach(uneven_groups())[1], truth)
    assert_same_gradient(plain.teach(uneven_groups())[1], truth)
    assert_same_gradient(ours.limit(activation_checkpointing=True).teach(uneven_groups())[1], truth)


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("kind", [*FAST, *FALLBACK])
@torch.no_grad()
def test_sampled_logprobs_are_the_models_own(tiny, kind, merge):
    """Also trap 3: the adapter reaches the sampler."""
    ours, plain = Local(tiny(kind)).perturb().limit(merge=merge), Local(tiny(kind), fast_path=False)
    sampled = [(p, r) for p, replies in zip(PROMPTS, ours.sample(PROMPTS), strict=True) for r in replies]
    assert max(np.abs(own_logprobs(plain, p, r.ids).numpy() - r.logprobs).max() for p, r in sampled) > 0.1
    plain.perturb()
    for prompt, r in sampled:
        np.testing.assert_allclose(r.logprobs, own_logprobs(plain, prompt, r.ids), atol=2e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_learner_logprobs_hold_far_past_the_load_time_check(tiny, kind):
    ours, plain = Local(tiny(kind), algorithm={"epochs": 2}).perturb(), Local(tiny(kind), fast_path=False).perturb()
    random = np.random.default_rng(0)
    prompt, replies = random.integers(3, 250, 700), [reply(random.integers(3, 250, n)) for n in (600, 3)]
    with torch.enable_grad():
        ours.teach([group(prompt, replies, [0.0, 1.0])])
    for item in ours.items:
        np.testing.assert_allclose(item.old_logprobs, own_logprobs(plain, prompt, item.ids), atol=5e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_float32_weights_and_nearly_the_gradient(tiny, dtype):
    half, full = Local(tiny(), dtype=dtype).perturb(), Local(tiny()).perturb()
    assert half.loaded.shared
    assert {parameter.dtype for parameter in half.learner.parameters.values()} == {torch.float32}
    assert_same_gradient(half.teach(uneven_groups())[1], full.teach(uneven_groups())[1], tolerance=0.15)


def test_logits_far_from_zero_are_not_rounded_coarsely(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.write_caller(tmp_path))
    model.lm_head.weight.data[:, 0] = -20  # every logit is now near −100, as GPT-2's are
    model.save_pretrained(tmp_path)
    half, full = Local(str(tmp_path), dtype="bfloat16"), Local(str(tmp_path), fast_path=False)
    (replies,) = half.sample(PROMPTS[:1], count=16)
    gaps = [(own_logprobs(full, PROMPTS[0], r.ids) - torch.from_numpy(r.logprobs)).abs().mean().item() for r in replies]
    assert np.mean(gaps) < 0.02


def test_a_prompt_is_computed_once_for_its_group(tiny):
    local, seen = Local(tiny()), []
    local.learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, x, y: seen.append(x[0].numel()))
    prompt = list(range(3, 203))
    (replies,) = local.sample([prompt], count=8, eos=())
    assert sum(seen) == 200 + 8 * 11
    local.teach([group(prompt, replies, list(range(8)))])
    assert sum(seen) == 2 * 200 + 8 * 11 + len({tuple(r.ids[:end]) for r in replies for end in range(1, 12)})


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mistral"])
def test_common_beginnings_are_computed_once_and_give_the_models_own_gradient(tiny, kind):
    given = {"algorithm": {"importance_cap": 0}}
    ours, plain, seen = Local(tiny(kind), **given).perturb(), Local(tiny(kind), fast_path=False, **given).perturb(), []
    ours.learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, x, y: seen.append(x[0].numel()))
    system, replies = (
        list(range(3, 253)),
        [reply(x) for x in ([7, 8, 9, 0], [7, 8, 9, 0], [7, 8, 5, 5, 0], [7], [6, 0])],
    )
    groups = [group([*system, last], replies, [0.0, 0.5, 1.0, 3.0, 2.0]) for last in (11, 12)]
    assert_same_gradient(ours.teach(groups)[1], own_gradient(plain, groups))
    assert sum(seen) == 250 + 2 * (1 + 6)


@pytest.mark.parametrize("given", [{}, {"lora": {"rank": 0}}, {"algorithm": "ppo", "train_layers": 1}], ids=str)
def test_the_samplers_pass_over_a_long_prompt_serves_the_update_and_changes_no_bit(tiny, given):
    given, seen = given | {"kl": {"coef": 0.1}}, []
    kept, replayed = (Local(tiny(), **given).perturb().limit(micro_batch_tokens=260, kept_tokens=450) for _ in range(2))
    plain, prompts = Local(tiny(), fast_path=False, **given).perturb(), [list(range(n, n + 200)) for n in (3, 4, 5)]
    embeddings = kept.learner.policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, x, y: seen.append(x[0].numel() if torch.is_grad_enabled() else 0))
    for lengths in (12, 1):  # the second round would meet any pass that the first update had left stale
        sampled = kept.sample(prompts, max_new_tokens=lengths)
        groups = [group(p, replies, [0.0, 1.0, 3.0, 2.0]) for p, replies in zip(prompts, sampled, strict=True)]
        assert seen.count(200) == 2  # all that there is room for
        ours, again, truth = (local.teach(groups, lr=1e-3)[1] for local in (kept, replayed, plain))
        assert seen.count(200) == 3 * kept.config.algorithm.epochs
        assert all(torch.equal(ours[name], again[name]) for name in again)
        assert_same_gradient(ours, truth, tolerance=2e-3)
        seen.clear()


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_attention_in_blocks_gives_nearly_the_gradient_in_bfloat16(tiny, kind):
    random = np.random.default_rng(0)
    replies = [reply(random.integers(3, 250, n)) for n in (250, 30, 40)]
    groups, given = (
        [group(random.integers(3, 250, 420), replies, [0.0, 1.0, 3.0])],
        {"algorithm": {"importance_cap": 0}},
    )
    half, plain = Local(tiny(kind), dtype="bfloat16", **given), Local(tiny(kind), fast_path=False, **given).perturb()
    assert_same_gradient(half.perturb().teach(groups)[1], own_gradient(plain, groups), tolerance=0.15)


def test_the_gradient_follows_the_temperature_and_a_soft_cap(tiny):
    given = {"sampling": {"temperature": 0.6}, "algorithm": {"importance_cap": 0}}
    ours, plain = (Local(tiny("gemma2"), fast_path=fast, **given).perturb() for fast in (True, False))
    assert_same_gradient(ours.teach(uneven_groups())[1], own_gradient(plain, uneven_groups(), 0.6))


@pytest.mark.parametrize("rank", [4, 0])
def test_no_tensor_holds_tokens_times_vocabulary(tiny, monkeypatch, rank):
    local, rows = Local(tiny(), lora={"rank": rank}).perturb(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
                rows.append(result.numel() // VOCABULARY)
            return result

    whole = local.teach(uneven_groups())[1]
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 16 * VOCABULARY)
    with Watch():
        chunked = local.teach(uneven_groups())[1]
    assert max(rows) <= 32 < sum(len(item.ids) for item in local.items)  # the weights themselves are 32 wide
    assert_same_gradient(chunked, whole)
