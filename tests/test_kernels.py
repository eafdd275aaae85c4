"""Each piece of arithmetic that headway does in its own way, against the library's."""

import copy
import shutil

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from headway.inference.builtin.cache import Shelf, Step
from headway.learner import fastpath
from headway.models import adapters, norms
from headway.models.attention import AttentionSpec
from headway.models.kernels.cpu import native
from headway.models.prefix_tree import PrefixTree
from kit.local import Local

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
PROMPTS = [list(range(5, 60)), [9], [70, 80, 90, 100]]


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr(fastpath, "_WORTH_BUILDING", 0)


@given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_forest_holds_each_beginning_once_and_a_token_follows_just_its_own(sequences):
    forest = PrefixTree.of([np.array(sequence, np.int32) for sequence in sequences])
    assert len(forest.ids) == len({tuple(x[: n + 1]) for x in sequences for n in range(len(x))})
    pasts = {i: [j for span in (*b.past, b.own) for j in span if j <= i] for b in forest.branches for i in b.own}
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert forest.ids[path].tolist() == sequence
        for position, i in enumerate(path):
            assert forest.positions[i] == position
            assert [j for j in range(i + 1) if i < forest.ends[j]] == pasts[i] == path[: position + 1].tolist()


def gradients(module, x):
    inputs = [x := x.clone().requires_grad_(), *(p for p in module.parameters() if p.requires_grad)]
    output = module(x)
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


def test_the_adapted_layer_is_pefts():
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False)
    theirs = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(24, 40)), lora)
    adapters.streamline(ours := copy.deepcopy(theirs))
    x = torch.randn(2, 5, 24)
    torch.testing.assert_close(gradients(ours, x), gradients(theirs, x))


@pytest.mark.parametrize(("kind", "replaced"), [(LlamaRMSNorm, True), (Gemma2RMSNorm, False)])
def test_a_norm_is_replaced_only_by_its_equal(kind, replaced):
    torch.manual_seed(0)
    theirs, x = kind(48, eps=1e-3), 0.05 * torch.randn(2, 5, 48)
    torch.nn.init.normal_(theirs.weight)
    norms.fuse(ours := copy.deepcopy(theirs))
    assert ("forward" in vars(ours)) == replaced
    torch.testing.assert_close(gradients(ours, x), gradients(theirs, x), atol=1e-4, rtol=1e-4)


@needs_gcc
@pytest.mark.parametrize("kind", ["qwen2", "mistral", "gemma2"])
def test_decoding_in_c_draws_torchs_tokens(tiny, build, kind):
    ours, theirs = (Local(tiny(kind, head_dim=16)).perturb() for _ in range(2))
    assert ours.learner.policy.native
    theirs.learner.policy.native = None
    drawn = (x.limit(sampling_rows=7).sample(PROMPTS, eos=range(0, 262, 25), max_new_tokens=50) for x in (ours, theirs))
    for a, b in zip(*([reply for replies in groups for reply in replies] for groups in drawn), strict=True):
        assert a.ids.tolist() == b.ids.tolist()
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=2e-4)


@needs_gcc
@pytest.mark.parametrize("wide", [True, False], ids=["as this CPU", "without AVX-512"])
def test_attention_in_bfloat16_is_within_rounding_and_keeps_a_nan(tiny, build, monkeypatch, wide):
    if not wide:
        if "x86" not in torch.cpu.get_capabilities()["architecture"]:
            pytest.skip("needs x86")
        monkeypatch.setattr(native, "_FLAGS", [*native._FLAGS, "-mno-avx512f"])
    kernels = Local(tiny(head_dim=32), dtype="bfloat16").learner.policy.native
    assert kernels
    torch.manual_seed(0)
    cached, new = (
        torch.randn(2, 2, 5, 2, 48, 32).bfloat16(),
        [3 * torch.randn(3, n, 1, 32).bfloat16() for n in (4, 2, 2)],
    )
    new[0][2, 3, 0, 7] = torch.nan
    outputs = []
    for dtype, by in ((torch.bfloat16, kernels), (torch.float32, None)):
        shelves = Shelf(), Shelf()
        for shelf, pair in zip(shelves, cached, strict=True):
            shelf.reserve(5, 48)
            shelf.layers.append(tuple(x.to(dtype, copy=True) for x in pair))
        step = Step(*shelves, [(4, 48, 0), (0, 1, 47), (4, 48, 16)], torch.device("cpu"), by)
        outputs.append(step.attend(*(x.to(dtype) for x in new), AttentionSpec(0.2)).float())
    torch.testing.assert_close(*outputs, rtol=2**-8, atol=1e-4, equal_nan=True)
    assert outputs[0].isnan().sum() == 32


@needs_gcc
def test_the_product_in_c_is_torchs_for_any_number_of_rows(tiny, build):
    torch.manual_seed(0)
    weight, bias, x = (torch.randn(shape).bfloat16() for shape in ((96, 70), (96,), (41, 70)))
    kernels = Local(tiny(head_dim=32), dtype="bfloat16").learner.policy.native
    if not (product := kernels.product(weight, bias)):
        pytest.skip("this CPU has no AVX512-BF16, or has AMX")
    exact = F.linear(x.float(), weight.float(), bias.float())
    torch.testing.assert_close(product(x).float(), exact, rtol=2**-8, atol=1e-4)
    assert all(torch.equal(product(x[:rows]), product(x)[:rows]) for rows in range(41))
    assert kernels.product(weight[:90], None) is None
    with pytest.raises(ValueError, match="70 inputs"):
        product(x[:, :68])


@pytest.mark.parametrize("fault", ["no compiler", "wrong result"])
def test_kernels_that_are_missing_or_wrong_are_left_out_with_a_notice(tiny, build, monkeypatch, fault):
    if fault == "no compiler":
        monkeypatch.setenv("PATH", "")
    else:
        monkeypatch.setattr(native.Native, "attend", lambda _, query, *rest: query.transpose(1, 2))
    local = Local(tiny(head_dim=16))
    assert local.loaded.shared and not local.learner.policy.native
    assert "Decoding with torch's kernels" in local.loaded.notices[0]
