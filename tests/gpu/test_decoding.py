"""The decoding engine on a GPU: the CPU's tokens, with few launches and fewer waits."""

import gc

import numpy as np
import pytest
import torch

from headway.inference.builtin.kv_cache import KVCache
from kit.gpu import on_gpu
from kit.local import Local
from kit.turns import play

PROMPTS = [list(range(5, 135)), [9], list(range(70, 134))]
ROW_OPTIONS = {"eos": [0, 7], "max_new_tokens": 40}


def assert_same_replies(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.ids.tolist(), a.finish) == (b.ids.tolist(), b.finish)
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-3)


def flat(groups):
    return [reply for replies in groups for reply in replies]


@pytest.fixture(scope="module")
def pair(tiny):
    """The same float32 weights on a GPU and on the CPU."""
    return on_gpu(tiny("qwen3"), "float32").perturb(), Local(tiny("qwen3")).perturb()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"greedy": True, "repetition_penalty": 1.5},
        {"top_p": 0.8, "temperature": 0.7, "stop": [*"QRSTUV", "zz"]},
        {"top_k": 9},
    ],
    ids=str,
)
def test_the_tokens_are_the_cpus(pair, options):
    gpu, cpu = (flat(local.sample(PROMPTS, **ROW_OPTIONS | options)) for local in pair)
    assert "cuda_graphs" in pair[0].features
    assert_same_replies(gpu, cpu)
    assert "greedy" in options or {reply.finish for reply in gpu} > {"length"}


def test_rows_that_wait_or_are_preempted_get_the_same_tokens(tiny, pair):
    options = {"count": 3, "eos": [], "max_new_tokens": 200, "repetition_penalty": 1.2}
    tight = on_gpu(tiny("qwen3"), "float32").perturb().limit(cache_tokens=11 * 64, merge=False)
    prefilled, embeddings = [], tight.learner.policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, x, y: prefilled.append(x[0].shape[1]) if x[0].shape[0] == 1 else None)
    assert_same_replies(flat(tight.sample(PROMPTS[1:2], **options)), flat(pair[1].sample(PROMPTS[1:2], **options)))
    assert len(prefilled) > 1  # the prompt, and then a preempted row


def test_a_size_at_which_the_model_reads_the_device_runs_without_a_graph(pair):
    """A mixture of experts does so from a few dozen rows on, which the load check never reaches."""
    reads, norm = [], pair[0].learner.policy.model.model.norm
    with norm.register_forward_hook(lambda _, x, y: reads.append(y.sum().item()) if len(y) > 8 else None):
        assert_same_replies(*(flat(local.sample(PROMPTS, **ROW_OPTIONS)) for local in pair))
    assert len(reads) >= 16


def test_turns_get_the_cpus_tokens(pair):
    (gpu_contexts, gpu), (cpu_contexts, cpu) = (zip(*play(local, episodes=3), strict=True) for local in pair)
    assert gpu_contexts == cpu_contexts
    assert_same_replies(gpu, cpu)


@pytest.fixture(scope="module")
def hybrids(tiny):
    return on_gpu(tiny("qwen3_5_text"), "float32").perturb(), Local(tiny("qwen3_5_text")).perturb()


def test_a_hybrids_state_stays_as_it_was_when_its_turn_ended_in_mid_burst(hybrids):
    (gpu_contexts, gpu), (cpu_contexts, cpu) = (zip(*play(local, episodes=3), strict=True) for local in hybrids)
    assert "cuda_graphs" in hybrids[0].features and gpu_contexts == cpu_contexts
    assert_same_replies(gpu, cpu)


def test_a_capture_that_breaks_off_does_not_move_a_hybrids_state_on(hybrids):
    reads, norm = [], hybrids[0].learner.policy.model.model.norm
    with norm.register_forward_hook(lambda _, x, y: reads.append(y.sum().item()) if len(y) > 8 else None):
        assert_same_replies(*(flat(local.sample(PROMPTS, **ROW_OPTIONS)) for local in hybrids))
    assert len(reads) >= 16


def test_the_real_kernel_serves_a_captured_graph(tiny, pair, sim, monkeypatch):
    """The other tests use the simulator's stand-in for it, which is faster."""
    from simcuda import triton_launch

    monkeypatch.setattr(triton_launch, "interpret", True)
    assert_same_replies(*(flat(local.sample([list(range(5, 67))], count=2, max_new_tokens=5)) for local in pair))


def test_the_host_waits_at_most_once_in_8_tokens(tiny, sim, record_property):
    options = {"top_p": 0.9, "repetition_penalty": 1.1, "stop": ["never said"], "eos": [0], "max_new_tokens": 96}
    local = on_gpu(tiny()).limit(sampling_rows=8)  # so that rows leave and others join
    sim.reset()
    replies = flat(local.sample(PROMPTS, count=4, **options))
    steps = sim.launches["graph"] + 1
    record_property("host syncs while decoding", f"{sim.syncs.total()} in {steps} steps, each a token for every row")
    assert max(len(reply.ids) for reply in replies) == 96
    assert sim.syncs.total() <= steps / 8, sim.syncs


def test_launches_do_not_grow_with_the_layers_once_a_graph_is_captured(tiny, sim, record_property):
    launches = {}
    for layers in (1, 4):
        local, counts = on_gpu(tiny(num_hidden_layers=layers)), []
        for tokens in (17, 33):  # the second has one more burst
            sim.reset()
            local.sample(PROMPTS, eos=[], max_new_tokens=tokens)
            counts.append(sim.launches.total())
        launches[layers] = (counts[1] - counts[0]) / 16
    record_property("launches from the host for a decoded token, by layers", launches)
    assert launches[1] == launches[4] < 3


@pytest.mark.parametrize("given", [{}, {"quantize": "4bit"}, {"lora": {"rank": 0}}], ids=str)
def test_the_cache_is_in_half_precision_and_is_freed_for_learning(tiny, monkeypatch, given):
    if "quantize" in given:
        pytest.importorskip("bitsandbytes")
    local, dtypes, write = on_gpu(tiny(hidden_size=64), **given), set(), KVCache.write
    monkeypatch.setattr(KVCache, "write", lambda cache, *x: (write(cache, *x), dtypes.add(cache.layers[0][0].dtype)))
    gc.collect()
    gc.disable()  # it must go at once, and not whenever the collector next runs
    try:
        before = torch.cuda.memory_allocated()
        local.sample(PROMPTS)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
    assert dtypes == {torch.bfloat16}
    assert {"paged_cache", "decode_kernel", "cuda_graphs"} < local.features


def test_a_fused_norm_keeps_its_inputs_precision_under_autocast(tiny):
    policy = on_gpu(tiny()).learner.policy
    with policy.autocast():
        assert policy.model.model.norm(torch.ones(1, 32, dtype=torch.bfloat16, device="cuda")).dtype == torch.bfloat16


@pytest.mark.slow
def test_graphs_can_be_switched_off(tiny):
    assert on_gpu(tiny()).features - on_gpu(tiny(), features={"cuda_graphs": False}).features == {"cuda_graphs"}
