"""`make test-gpu`: the code that only CUDA runs."""

import numpy as np
import pytest
import torch

from kit.local import Local, assert_same_gradient, uneven_groups
from kit.runs import KILL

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
        {"at": "headway.model.network:Network.features", "do": hoard, "call": 8, "times": 3},
        {"at": "headway.learner.optimizer:Optimizer.step", "do": KILL, "call": 5},
    ]
    project.run(device="cuda", dtype="auto", algorithm="ppo", kl={"coef": 0.05}, faults=faults)
    assert project.incidents == ["learner-died-SIGKILL", "out-of-memory"]
    assert len(project.metrics) == 6
