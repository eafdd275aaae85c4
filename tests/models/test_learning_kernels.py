"""learning.c beside torch, with this CPU's instructions and with AVX2 alone."""

import contextlib
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import CohereConfig, LlamaConfig
from transformers.models.cohere.modeling_cohere import CohereAttention
from transformers.models.llama import modeling_llama

from headway import protocol
from headway.learner.load_check import features
from headway.models import rotary, swiglu
from headway.models.adapters import LowRank
from headway.models.attention import AttentionSpec
from headway.models.head import Head
from headway.models.kernels.blockwise import BlockwiseAttention
from headway.models.kernels.cpu import building
from headway.models.kernels.cpu.attention import Visibility
from headway.models.kernels.cpu.learning import LearningKernels
from headway.models.prefix_tree import Branch, PrefixTree, within
from kit import families
from kit.local import Local, assert_same_gradient, uneven_groups
from kit.runs import sample_of

pytestmark = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")
SHAPE = {"head_dim": 32, "vocab_size": 272}  # which every kernel can take
build_once = functools.cache(building.library)


@functools.cache
def built(dtype, wide):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "FLAGS", building.FLAGS + ["-mno-avx512f"] * (not wide))
        kernels = LearningKernels(dtype)
    kernels.dtype = dtype
    return kernels


@pytest.fixture(scope="module", params=["float32", "bfloat16", "float32 with AVX2", "bfloat16 with AVX2"])
def kernels(request):
    return built(getattr(torch, request.param.split()[0]), wide="AVX2" not in request.param)


@pytest.fixture
def for_tiny_models(monkeypatch):
    monkeypatch.setattr(features, "_WORTH_BUILDING", 0)
    monkeypatch.setattr(building, "library", build_once)


def randoms(kernels, *shapes, size=1):
    torch.manual_seed(0)
    return [(size * torch.randn(shape)).to(kernels.dtype).requires_grad_() for shape in shapes]


def assert_exact(ours, exact, inputs, tolerance=1e-5, floor=0):
    """Compare a result and its gradients with those in float64. In bfloat16, only a few roundings may differ."""
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    output, expected = ours(*inputs), exact(*doubles)
    slope = torch.randn_like(output)
    mine = output, *torch.autograd.grad(output, inputs, slope)
    theirs = expected, *torch.autograd.grad(expected, doubles, slope.double())
    for a, b in zip(mine, theirs, strict=True):
        assert (a - b).norm() <= max(tolerance, torch.finfo(inputs[0].dtype).eps) * (b.norm() + floor)


@given(
    rows=st.integers(0, 20),
    inputs=st.sampled_from([1, 8, 13, 22, 576, 1537, 1560]),
    outputs=st.sampled_from([16, 24, 112, 256, 400]),
    rank=st.sampled_from([0, 3, 8, 16, 128, 130]),
    transposed=st.booleans(),
)
def test_the_product_is_torchs(kernels, rows, inputs, outputs, rank, transposed):
    shapes = (rows, inputs), (outputs, inputs), (rows, rank), (outputs, rank)
    x, weight, left, right = (each.detach() for each in randoms(kernels, *shapes))
    weight, right = (each.T if transposed else each.T.contiguous() for each in (weight, right))
    ours = kernels.products.matmul(x, weight, LowRank(left, right, 2) if rank else None)
    exact = x.double() @ weight.double() + 2 * left.double() @ right.double()
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= max(1e-5, torch.finfo(kernels.dtype).eps) * exact.norm()


STRETCHES = st.lists(st.tuples(st.integers(1, 3), st.sampled_from([1, 7, 16, 40, 210])), min_size=1, max_size=3)


@given(st.lists(STRETCHES, min_size=1, max_size=5), st.floats(0, 0.9), st.booleans(), st.sampled_from([16, 112]))
def test_attention_and_its_gradient_are_torchs(kernels, sequences, already_run, is_sharp, width):
    tree = PrefixTree.of([np.array([token for token, n in each for _ in range(n)], np.int32) for each in sequences])
    size = len(tree.ids)
    stretch = range(int(already_run * size), size)
    scale = (50 if is_sharp and kernels.dtype == torch.float32 else 1) / width**0.5
    branches, spec = within(tree.branches, stretch), AttentionSpec(scale)
    assert_exact(
        functools.partial(kernels.attention.attend, spec=spec, seen=Visibility.of(branches)),
        functools.partial(BlockwiseAttention(branches).attend, spec=spec),
        randoms(kernels, (1, 4, len(stretch), width), (1, 2, size, width), (1, 2, size, width)),
        tolerance=2e-4,
        floor=scale,
    )


def test_branches_that_are_not_depth_first_are_left_to_torch():
    assert Visibility.of([Branch(range(2), ()), Branch(range(2, 4), ()), Branch(range(4, 6), (range(2),))]) is None


@pytest.mark.parametrize("rows", [3, 900])
def test_the_norm_is_torchs(kernels, rows):
    assert_exact(
        lambda x, weight: kernels.rowwise.norm(x.transpose(0, 1), weight, 0.1),
        lambda x, weight: F.rms_norm(x.transpose(0, 1), [48], weight, 0.1),
        randoms(kernels, (rows, 2, 48), (48,)),
    )


@pytest.mark.parametrize("size", [1, 200])
def test_swiglu_is_torchs_on_two_halves_of_one_tensor(kernels, size):
    assert_exact(
        lambda x: kernels.rowwise.swiglu(*x.chunk(2, -1)),
        lambda x: F.silu(x[..., :48]) * x[..., 48:],
        randoms(kernels, (2, 500, 96), size=size),
    )


def test_the_rotary_embedding_is_that_of_transformers(kernels):
    cos, sin = torch.randn(2, 2, 5, 64).to(kernels.dtype)
    assert_exact(
        lambda x: kernels.rowwise.rotate(x, cos, sin),
        lambda x: modeling_llama.apply_rotary_pos_emb(x, x, cos, sin)[0],
        randoms(kernels, (2, 3, 5, 64)),
    )


@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1, None, 1), (0.5, 3, 0.7), (8, None, 0.2)])
def test_logprobs_and_their_gradient_are_torchs(kernels, scale, softcap, temperature):
    (raw,) = randoms(kernels, (200, 272), size=3)
    targets, wide = torch.arange(200) + 72, raw.detach().float().requires_grad_()
    expected = Head(torch.nn.Identity(), 272, scale, softcap).logprobs(
        wide, targets, temperature, entropy_gradient=True
    )
    expected[0].sum().backward()
    ours = kernels.rowwise.logprobs(raw.detach(), targets, scale=scale, softcap=softcap, temperature=temperature)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-5)
    rounding = max(2e-4, torch.finfo(kernels.dtype).eps)
    torch.testing.assert_close(raw.float(), wide.grad * (-temperature / scale), atol=1e-5, rtol=rounding)
    with pytest.raises(IndexError, match="vocabulary of 272"):
        kernels.rowwise.logprobs(raw.detach(), targets + 1, scale=1, softcap=None, temperature=1)


def test_a_certain_token_has_a_logprob_of_exactly_0(kernels):
    raw = torch.zeros(100, 32, dtype=kernels.dtype)
    raw[:, 0] = torch.linspace(25, 30, 100)
    logprobs, entropies = kernels.rowwise.logprobs(raw, torch.zeros(100), scale=1, softcap=None, temperature=0.7)
    assert not logprobs.any() and (entropies >= 0).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_own_row_alone(kernels, bad):
    x, rowwise = torch.ones(2, 32, dtype=kernels.dtype), kernels.rowwise
    x[0, 5] = bad
    results = [rowwise.norm(x, x[1], 1e-6), rowwise.swiglu(x, x), kernels.products.matmul(x, x[1].repeat(32, 1))]
    results += rowwise.logprobs(x, torch.tensor([0, 0]), scale=1, softcap=None, temperature=1)[:1]
    assert [[row.isfinite().all().item() for row in result] for result in results] == [[False, True]] * 4


def test_no_result_depends_on_the_number_of_threads(kernels):
    *inputs, x, weight = randoms(kernels, *[(1, heads, 70, 16) for heads in (4, 2, 2)], (70, 1600), (1600, 400))
    before, results = torch.get_num_threads(), []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        output = kernels.attention.attend(*inputs, AttentionSpec(1), Visibility.of([Branch(range(70), ())]))
        product = kernels.products.matmul(x.detach(), weight.detach())
        results.append([output, product, *torch.autograd.grad(output.sum(), inputs)])
    assert all(map(torch.equal, results[0], results[1]))


def test_only_the_usual_mlp_and_rotary_embedding_are_replaced():
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1}
    llama, own = LlamaConfig(**shape), modeling_llama.apply_rotary_pos_emb
    mlps = [modeling_llama.LlamaMLP(LlamaConfig(**shape, hidden_act=name)) for name in ("silu", "gelu", "silu")]
    mlps[2].act_fn.forward = lambda x: F.silu(x.clamp(max=10))
    attentions = [modeling_llama.LlamaAttention(llama, 0), CohereAttention(CohereConfig(**shape), 0)]
    with contextlib.ExitStack() as undo:
        rowwise = built(torch.float32, wide=True).rowwise
        assert [swiglu.fuse(mlp, undo, rowwise) for mlp in mlps] == [1, 0, 0]
        assert [rotary.fuse(attention, undo, rowwise) for attention in attentions] == [1, 0]
        with pytest.raises(RuntimeError, match="size"):
            attentions[0](torch.ones(1, 2, 32), position_embeddings=torch.ones(2, 1, 3, 32))
        assert modeling_llama.apply_rotary_pos_emb is own


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_gradient_is_torchs(tiny, for_tiny_models, checkpointing):
    ours, theirs = (Local(tiny(**SHAPE), features={"cpu_kernels": on}).perturb() for on in (True, False))
    assert ours.features - theirs.features == {"cpu_kernels"}
    with torch.profiler.profile() as profile:
        gradient = ours.limit(activation_checkpointing=checkpointing).teach(uneven_groups())[1]
    assert_same_gradient(gradient, theirs.teach(uneven_groups())[1])
    called = {event.name for event in profile.events()}
    assert {"_Attention", "_Rotation", "_SwiGLU"} < called
    assert not called & {"aten::_log_softmax", "aten::rsqrt_"}


@pytest.mark.parametrize("rank", [16, 0])
def test_in_bfloat16_the_reference_begins_with_the_policys_very_logprobs(tiny, for_tiny_models, rank):
    model = tiny(**SHAPE, hidden_size=256, intermediate_size=2048)
    local = Local(model, dtype="bfloat16", lora={"rank": rank}, kl={"coef": 0.1})
    assert "cpu_kernels" in local.features
    local.teach(uneven_groups())
    request = next(each for each in local.requests if isinstance(each, protocol.ComputeLogprobs))
    outputs = local.answer(replace(request, old=True))
    assert outputs and all(np.array_equal(each["old_logprobs"], each["ref_logprobs"]) for each in outputs)


@pytest.mark.parametrize("kind", sample_of(families.FAMILIES.values(), "qwen3", "gemma2"))
def test_each_family_gives_what_transformers_gives(tiny, for_tiny_models, kind):
    for rank in (16, 0):
        local = families.learner(tiny, kind, lora={"rank": rank})
        assert ("cpu_kernels" in local.features) == ("prefix_tree" in local.features)
        families.assert_equals_transformers(local)
