"""The fast path equals the plain one, and both equal the model run in the ordinary way."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from headway.model import head
from kit import models
from kit.local import Local, assert_same_gradient, group, reply, uneven_groups
from kit.models import VOCABULARY

FAST = ["llama", "qwen2", "qwen3", "gpt2", "gemma2", "mistral"]
FALLBACK = {"gpt_oss": "attention sinks", "bloom": "plain path", "mamba": "plain path"}
PROMPTS = [list(range(5, 22)), [9], [70, 80, 90, 100]]


def own_logprobs(local, prompt, ids, temperature=1.0):
    """With none of our code: one sequence, the model's own attention and its own logits."""
    assert not local.loaded.shared
    logits = local.learner.policy.model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)]


def own_gradient(local, groups):
    tokens, loss = sum(len(r.ids) for g in groups for r in g.replies), 0
    for g in groups:
        rewards = np.array([score.total for score in g.scores])
        for r, advantage in zip(g.replies, rewards - rewards.mean(), strict=True):
            loss = loss - advantage * own_logprobs(local, g.task.prompt_ids, r.ids).sum() / tokens
    parameters = local.learner.parameters
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "weights"])
@pytest.mark.parametrize("kind", [*FAST, *FALLBACK])
def test_gradient_is_the_models_own(tiny, kind, rank):
    given = {"lora": {"rank": rank}, "algorithm": {"importance_cap": 0}}
    ours, plain = Local(tiny(kind), **given).perturb(), Local(tiny(kind), fast_path=False, **given).perturb()
    assert ours.loaded.shared == (kind in FAST)
    assert kind in FAST or FALLBACK[kind] in " ".join(ours.loaded.notices)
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
        np.testing.assert_allclose(item.estimates.old, own_logprobs(plain, prompt, item.ids), atol=5e-4)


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
    assert sum(seen) == 2 * (200 + 8 * 11)


@pytest.mark.parametrize("rank", [4, 0])
def test_trap_10_no_tensor_holds_tokens_times_vocabulary(tiny, monkeypatch, rank):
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
