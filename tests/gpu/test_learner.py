"""Learning on a GPU gives the CPU's gradient, with one attention call a layer and no wait for the device."""

import pytest
import torch

from kit.gpu import EVERYTHING, long_groups, on_gpu
from kit.local import Local, assert_same_gradient

NO_IMPORTANCE = {"algorithm": {"importance_cap": 0}}
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.15, "float16": 0.02}


def assert_gradient_is_the_cpus(model, dtype, groups, limits=None, **given):
    gpu, cpu = on_gpu(model, dtype, **NO_IMPORTANCE | given), Local(model, fast_path=False, **NO_IMPORTANCE | given)
    with torch.no_grad():
        for name, weight in cpu.perturb().weights().items():
            gpu.learner.parameters[name].copy_(weight)
    assert_same_gradient(gpu.limit(**limits or {}).teach(groups)[1], cpu.teach(groups)[1], TOLERANCE[dtype])
    assert gpu.warnings == [notice for notice in gpu.loaded.notices if "experts" not in notice] == []
    return gpu


@pytest.mark.parametrize(
    ("kind", "dtype", "left_off"),
    [
        ("llama", "bfloat16", set()),
        ("qwen3", "float16", set()),
        ("mistral", "float16", set()),
        ("mixtral", "float32", {"flash_attention"}),
        ("gemma2", "float16", {"flash_attention", "fused_norms"}),
        ("gpt2", "float16", {"fused_norms", "fused_projections"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gradient_is_the_cpus(tiny, kind, dtype, left_off):
    assert EVERYTHING - assert_gradient_is_the_cpus(tiny(kind), dtype, long_groups()).features == left_off


@pytest.mark.parametrize(
    ("given", "limits"),
    [
        ({"lora": {"rank": 0}}, {}),
        ({"lora": {"rank": 0}, "train_layers": 1}, {"activation_checkpointing": True, "micro_batch_tokens": 200}),
        ({"algorithm": "ppo", "kl": {"coef": 0.1}}, {}),
    ],
    ids=["all weights", "top layer in small batches", "ppo"],
)
def test_the_gradient_is_the_cpus_in_other_modes(tiny, given, limits):
    assert "flash_attention" in assert_gradient_is_the_cpus(tiny(), "float16", long_groups(), limits, **given).features


@pytest.mark.slow
def test_without_flash_attention_long_branches_need_no_square_mask(tiny, sim):
    groups = long_groups([(1500, (540, 2))])
    local = assert_gradient_is_the_cpus(tiny("mistral"), "float16", groups, features={"flash_attention": False})
    sim.reset()
    local.teach(groups)
    assert sim.launches["_scaled_dot_product_efficient_attention"] and not sim.launches["_flash_attention_forward"]
    assert sim.peak.value - sim.live.value < 4 * 4 * 2040**2 / 2  # half of what a layer's float32 scores would take


def test_attention_calls_do_not_grow_with_the_branches(tiny, sim, record_property):
    local, calls = on_gpu(tiny()), {}
    for branches in (2, 64):
        sim.reset()
        local.teach(long_groups([(40, [30] * branches)]))
        calls[branches] = sum(count for name, count in sim.launches.items() if "attention" in name)
    record_property("attention calls in an update of 2 layers, by branches", calls)
    assert calls == {2: 4, 64: 4}  # forward and backward


@pytest.mark.parametrize(
    "given",
    [
        {"kl": {"coef": 0.1}},
        {"algorithm": {"name": "gspo", "entropy_bonus": 0.01}, "lora": {"rank": 0}},
        {"algorithm": "ppo", "memory": {"activation_checkpointing": True}},
    ],
    ids=["grpo", "gspo", "ppo"],
)
def test_no_micro_batch_waits_for_the_device(tiny, monkeypatch, given):
    local = on_gpu(tiny(), **given).perturb().limit(micro_batch_tokens=200)
    learner, passes = local.learner, []

    def policy_share(*arguments, own=learner._policy_share):
        torch.cuda.set_sync_debug_mode("error")
        passes.append(arguments)
        return own(*arguments)

    def release(own=learner.release):  # which follows the last backward pass
        torch.cuda.set_sync_debug_mode(0)
        own()

    monkeypatch.setattr(learner, "_policy_share", policy_share)
    monkeypatch.setattr(learner, "release", release)
    try:
        assert local.teach(long_groups())[0]["grad_norm"] > 0
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert len(passes) > 2


def test_cudnns_attention_is_off(tiny):
    torch.backends.cuda.enable_cudnn_sdp(True)
    on_gpu(tiny(), fast_path=False)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_starting_adapter_is_read_without_touching_gpu_0(tiny, tmp_path, two_gpus, monkeypatch):
    import peft

    Local(tiny()).perturb().learner.policy.adapter.save_pretrained(tmp_path)
    devices, read = [], peft.load_peft_weights
    monkeypatch.setattr(peft, "load_peft_weights", lambda *x, **y: devices.append(y["device"]) or read(*x, **y))
    local = Local(str(tmp_path), device="cuda:1", dtype="bfloat16")
    assert devices == ["cpu"]
    assert {str(weight.device) for weight in local.weights().values()} == {"cuda:1"}
    assert local.features == EVERYTHING
