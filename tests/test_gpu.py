"""`make test-gpu`: the code that only CUDA runs."""

import shutil

import numpy as np
import pytest
import torch

from kit.local import Local, assert_same_gradient, uneven_groups
from kit.runs import KILL, STOP

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.15), ("float16", 0.05)])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma2"])
def test_the_gradient_is_the_cpus(tiny, kind, dtype, tolerance):
    gpu, cpu = Local(tiny(kind), device="cuda", dtype=dtype), Local(tiny(kind))
    assert gpu.loaded.shared
    with torch.no_grad():
        for name, weight in cpu.perturb().weights().items():
            gpu.learner.parameters[name].copy_(weight)
    assert_same_gradient(gpu.teach(uneven_groups())[1], cpu.teach(uneven_groups())[1], tolerance)


def test_the_sampler_draws_the_cpus_tokens(tiny):
    (gpu,), (cpu,) = (Local(tiny(), device=device).sample([[5, 6, 7]]) for device in ("cuda", "cpu"))
    for ours, theirs in zip(gpu, cpu, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)


def test_ppo_survives_a_kill_and_running_out_of_memory(project):
    hoard = "import torch\nif torch.is_grad_enabled(): torch.empty(2**42, device='cuda')"
    faults = [
        {"at": "headway.models.policy:PolicyModel.features", "do": hoard, "call": 8, "times": 3},
        {"at": "headway.learner.optimizer:Optimizer.step", "do": KILL, "call": 5},
    ]
    project.run(device="cuda", dtype="auto", algorithm="ppo", kl={"coef": 0.05}, faults=faults)
    assert project.incidents == ["learner-died-SIGKILL", "out-of-memory"]
    assert len(project.metrics) == 6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("changes", [{"shard": False}, {"shard": True}, {"shard": True, "offload": True}], ids=str)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_two_gpus_over_nccl_learn_what_one_cpu_does(project, unbroken, changes, sequence_parallel):
    frozen = {"at": "headway.learner.learner:Learner._policy_share", "do": STOP, "call": 3, "rank": "1"}
    memory = {"sequence_parallel": sequence_parallel}
    project.run(device="cuda", cluster={"learners": 2} | changes, memory=memory, faults=[frozen])
    assert project.metrics[0]["grad_norm"] == pytest.approx(unbroken.metrics[0]["grad_norm"], rel=0.01)
    assert "The learner (rank 1, pid" in project.incident("learner-frozen")


@pytest.mark.skipif(not shutil.which("vllm"), reason="needs vLLM")
@pytest.mark.parametrize("rank", [16, 0])
def test_vllm_shares_the_gpu_by_sleeping(project, rank):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    project.run(model=model, device="cuda:0", dtype="auto", sampler="vllm", lora={"rank": rank}, optimizer={"lr": 1e-4})
    assert all(line.get("sampler_gap", 0) < 0.1 for line in project.metrics)
    assert project.incidents == []
