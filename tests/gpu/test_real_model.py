"""SmolLM2-135M on the simulated GPU, through the real command. It is downloaded, so `make test-gpu` leaves this out."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from bench import rewards, workloads
from kit import runs
from kit.gpu import EVERYTHING, features_on


def first_gradient(folder):
    """AdamW's first moment after one step is a tenth of the gradient, as clipped."""
    state = safetensors.numpy.load_file(folder / "checkpoints" / "step-1" / "optimizer-00000.safetensors")
    return np.concatenate([state[name].flatten() for name in sorted(state) if name.endswith("exp_avg")])


@pytest.mark.slow
def test_smollm2_learns_sums_with_every_feature_on_and_has_the_cpus_gradient(
    project, sim, record_property, monkeypatch
):
    monkeypatch.setattr(runs, "PATIENCE", 1800)
    workloads.write(project.folder)
    project.settings |= {
        "model": workloads.MODEL,
        "data": "sums.jsonl",
        "rewards": [f"{rewards.__file__}:brief_and_right"],
        "eval": {"data": "sums_eval.jsonl", "limit": 50},
        "sampling": {"max_new_tokens": 16},
        "optimizer": {"lr": 3e-4},
        "checkpoint": {"every": 1, "keep": 9},
        "seed": 1,  # with seed 0 every group of the first step ties, and there is no gradient
        "prompts_per_step": 4,
        "group_size": 8,
    }
    assert "on cuda:0 in bfloat16, fast path" in project.run(steps=6).output
    assert features_on(project) == EVERYTHING
    assert project.incidents == []

    # With no checkpoint, the CPU learns again from the journal's first step: the same episodes, on the plain path.
    on_cpu = shutil.copytree(project.out, project.folder / "cpu", ignore=shutil.ignore_patterns("checkpoints", "final"))
    stop = {"at": "headway.store.checkpoints:Checkpoints.prune", "do": runs.KILL, "after": True}
    plain = {"device": "cpu", "dtype": "float32", "fast_path": False, "recovery": {"restarts": 0}}
    plain["steps"] = 7  # a finished run takes another dtype only if it is extended
    assert "plain path" in project.run(code=3, out="cpu", faults=[stop], env={"SIMCUDA": "0"}, **plain).output
    ours, theirs = first_gradient(project.out), first_gradient(on_cpu)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    first, *_, last = project.metrics
    record_property("SmolLM2-135M, step-1 gradient against the CPU's plain path in float32", f"{error:.1%} off")
    record_property("SmolLM2-135M, held-out reward over 6 steps", f"{first['eval_reward']} to {last['eval_reward']}")
    assert error < 0.15
    assert last["eval_reward"] > first["eval_reward"] + 0.2
