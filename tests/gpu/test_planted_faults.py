"""The load check finds faults that are planted in the GPU's code, and leaves off just the feature that has one."""

from dataclasses import replace

import pytest
import torch
import transformers

from headway.inference.builtin.model_runner import ModelRunner
from headway.models.kernels.cuda import flash
from kit import models
from kit.gpu import EVERYTHING, on_gpu
from kit.runs import sample_of


class SiluForInference(torch.nn.Module):
    """Like the hub's: it writes its output with no word to autograd."""

    can_torch_compile = True

    def forward(self, x):
        return torch.nn.functional.silu(x.detach())


@pytest.fixture
def hub(monkeypatch):
    """Stands where `kernels` would download, and notes what it is asked for. It has only a SiLU."""
    layers = pytest.importorskip("kernels._internals.layer.layer", reason="this transformers fetches none by default")
    asked = []

    def fetch(repository, module_class):
        asked.append(module_class.__name__)
        if "SiLU" not in module_class.__name__:
            raise FileNotFoundError(repository)
        return SiluForInference

    monkeypatch.setattr(layers, "_get_layer_memoize", fetch)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    return asked


def test_no_kernel_is_fetched_from_the_hub(tiny, hub):
    assert on_gpu(tiny("qwen2")).features == EVERYTHING
    assert hub == []


def test_nor_for_a_reward_model(tiny, hub):
    from headway.model_ref import locate
    from headway.rewards.reward_model import RewardModel
    from headway.rewards.specs import RewardModelSpec

    source = locate(tiny("qwen2", head=transformers.AutoModelForSequenceClassification, num_labels=1), "model")
    options = {"label": None, "logit": False, "batch_size": 2, "trust_remote_code": False}
    scores = RewardModel(RewardModelSpec(model=source, tokenizer=source, device="cuda", **options))(
        ["a"] * 2, ["b", "c"]
    )
    assert len(set(scores)) == 2
    assert hub == []


def test_a_hub_kernel_that_the_user_asked_for_is_refused_if_it_has_no_backward(tiny, hub, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    with pytest.raises(AssertionError, match=r"layers.0.mlp.act_fn \(SiLUActivation\) has no backward pass"):
        on_gpu(tiny("qwen2"), lora={"targets": ["q_proj"]})  # every trained parameter still gets some gradient
    assert "SiLUActivation" in hub


def test_a_function_with_no_backward_in_the_model_is_refused(tiny, monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", torch.no_grad()(modeling_llama.apply_rotary_pos_emb))
    with pytest.raises(AssertionError, match=r"no gradient reaches model.layers.0.self_attn.q_proj.lora_A"):
        on_gpu(tiny())


def assert_only_off(local, names, because):
    assert EVERYTHING - local.features == set(names)
    (warning,) = local.warnings
    assert warning.startswith(f"{names[0]} is off, because {because}")


def test_flash_attention_with_no_backward(tiny, monkeypatch):
    monkeypatch.setattr(flash.FlashAttention, "attend", torch.no_grad()(flash.FlashAttention.attend))
    assert_only_off(on_gpu(tiny()), ["flash_attention"], "it leaves 12 trained parameters with no gradient")


def test_flash_attention_whose_backward_is_wrong_only_for_a_shared_prompt(tiny, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "index_add_", torch.Tensor.index_copy_)  # the last branch's share alone
    assert_only_off(on_gpu(tiny(), "float16"), ["flash_attention"], "its gradient is off by")


@pytest.mark.parametrize(
    "fault", sample_of(["reads past the end", "skips the second page", "rounds its scores"], "reads past the end")
)
def test_a_wrong_decode_kernel(tiny, monkeypatch, fault):
    from headway.models.attention import AttentionSpec
    from headway.models.kernels import paged
    from headway.models.kernels.cuda import paged_attention

    class Rounding(AttentionSpec):
        def capped(self, scores):
            return scores.bfloat16().float()

    def attend(query, new, cache, batch, spec):
        if fault == "rounds its scores":
            spec = Rounding(spec.scale)
        elif fault == "reads past the end":
            batch.lengths.add_(1)
        else:
            batch.page_table[:, 1] = batch.page_table[:, 0]
        return paged.attend(query, new, cache, batch, spec)

    monkeypatch.setattr(paged_attention, "attend", attend)
    local = on_gpu(tiny())
    assert_only_off(local, ["decode_kernel", "cuda_graphs"], "its attention is off by")
    assert len(local.sample([[5, 6]], eos=[])[0][0].ids) == 12


def test_flash_attention_that_ignores_a_window_longer_than_the_probe(tiny, monkeypatch):
    def attend(*arguments, own=flash.FlashAttention.attend):
        return own(*arguments[:-1], replace(arguments[-1], window=None))

    monkeypatch.setattr(flash.FlashAttention, "attend", attend)
    assert_only_off(
        on_gpu(tiny("mistral", sliding_window=512)), ["flash_attention"], "its attention in a window is off"
    )


def test_a_graph_that_keeps_the_pages_it_was_captured_with(tiny, monkeypatch):
    def step(runner, state, own=ModelRunner._step):
        captured_with = vars(runner).setdefault("tables", {}).setdefault(state[0].shape, state[0].clone())
        own(runner, (captured_with, *state[1:]) if runner._graphs else state)

    monkeypatch.setattr(ModelRunner, "_step", step)
    assert_only_off(on_gpu(tiny()), ["cuda_graphs"], "its log-probs are off by")


def test_a_model_that_reads_the_device_while_decoding_gets_no_graphs(tmp_path):
    local = on_gpu(models.write(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))
    assert_only_off(local, ["cuda_graphs"], "it raised RuntimeError: called a synchronizing CUDA operation")


def test_a_sticky_error_or_a_broken_capture_is_not_carried_on_from(tiny, sim, monkeypatch):
    def corrupt(*_):
        sim.state.error = "CUDA error: an illegal memory access was encountered"
        sim.sync("the next call")

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match=r"UnsoundError: .*illegal memory access"):
        patch.setattr(flash.FlashAttention, "attend", corrupt)
        on_gpu(tiny())
    sim.state.error = None
    monkeypatch.setattr(torch.cuda.CUDAGraph, "record", lambda *_: sim.sync("a library's own"))
    with pytest.raises(AssertionError, match=r"UnsoundError: .*could not be captured"):
        on_gpu(tiny())


def test_a_gpu_from_before_ampere_trains_in_float16_without_flash(tiny, sim, monkeypatch):
    monkeypatch.setattr("simcuda.api.capability", (7, 5))
    local = on_gpu(tiny(), "auto")
    assert (local.learner.policy.dtype, local.warnings) == (torch.float16, [])
    assert EVERYTHING - local.features == {"flash_attention"}
