"""The real command on a GPU."""

import json
import os
import platform
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import headway
from bench.gpu import shapes
from kit import models
from kit.gpu import EVERYTHING, features_on
from kit.runs import KILL, STOP, Project, sample_of

HANG = "import simcuda.device; simcuda.device.state.hung = True"
PASS = "headway.learner.learner:Learner._policy_share"


def test_what_this_ran_on(record_property):
    versions = {"headway": headway, "torch": torch, "transformers": transformers}
    found = ", ".join(f"{name} {module.__version__}" for name, module in versions.items())
    name = torch.cuda.get_device_properties(0).name
    record_property("ran on", f"{torch.cuda.device_count()} × {name}; Python {platform.python_version()}, {found}")
    assert (name == "simulated GPU") == (os.environ.get("SIMCUDA") == "1")


def test_ppo_survives_a_kill_a_kernel_that_crashes_and_running_out_of_memory(project):
    hoard = "import torch; torch.empty(2**42, device='cuda')"
    faults = [
        {"at": "headway.models.kernels.cuda.flash:FlashAttention.attend", "do": "os.abort()", "times": 99},
        {"at": PASS, "do": hoard},
        {"at": "headway.inference.builtin.session:Session.__init__", "do": hoard, "call": 7},
        {"at": "headway.learner.optimizer:Optimizer.step", "do": KILL, "call": 3},
    ]
    command = project.run(algorithm="ppo", kl={"coef": 0.05}, cluster={"learners": 1}, faults=faults)
    assert project.incidents == ["feature-flash_attention", "learner-died-SIGKILL", "out-of-memory"]
    assert "flash_attention is off, because the learner was killed by SIGABRT while trying it" in command.output
    assert command.fired().count("#0") == 1
    assert "memory.cache_tokens" in command.output
    assert features_on(project) == EVERYTHING - {"flash_attention"}
    assert [line["sampler_gap"] < 0.1 for line in project.metrics] == [True] * 3


def test_check_prints_what_is_on_and_off_and_why(project):
    output = project.run("check", "run.toml", features={"fused_norms": False}).output
    assert "off       fused_norms: features.fused_norms is false" in output
    assert all(f"on        {name}: its log-probs are within" in output for name in EVERYTHING - {"fused_norms"})
    assert "and its gradient within" in output
    assert not project.out.exists()


def test_one_learner_keeps_off_a_gpu_that_a_reward_has(project, two_gpus):
    project.reward("def low(completions): return [int(os.environ['CUDA_VISIBLE_DEVICES']) + 5.0] * len(completions)")
    output = project.run(rewards=[{"use": "rewards.py:low", "device": "cuda"}], cluster={"learners": 1}, steps=1).output
    assert " on cuda:1 in bfloat16, fast path" in output
    assert project.metrics[0]["reward"] == 5


LAYOUTS = [
    ("replicated", "lora", False),
    ("sharded", "weights", False),
    ("sharded", "lora", True),
    ("offloaded", "weights", True),
]


@pytest.mark.parametrize(("layout", "trained", "sequence_parallel"), sample_of(LAYOUTS, LAYOUTS[1]))
def test_two_gpus_learn_what_one_cpu_does(project, two_gpus, tmp_path, tiny, layout, trained, sequence_parallel):
    settings = {"lora": {"rank": 16 * (trained == "lora")}, "steps": 1, "sampling": {"max_new_tokens": 3}}
    cpu = Project(tmp_path / "cpu", tiny())
    cpu.run(**settings)
    cluster = {"learners": 2, "shard": layout != "replicated", "offload": layout == "offloaded"}
    memory = {"sequence_parallel": sequence_parallel, "micro_batch_tokens": 16}
    project.run(cluster=cluster, memory=memory, recovery={"restarts": 0}, dtype="float16", **settings)
    assert project.metrics[0]["grad_norm"] == pytest.approx(cpu.metrics[0]["grad_norm"], rel=0.02)
    assert features_on(project) >= EVERYTHING - {"fused_lora"}
    assert project.incidents == []


@pytest.mark.parametrize("once", sample_of([True, False], True))
def test_fsdp_gathers_in_bfloat16_and_reduces_once_an_update(project, two_gpus, sim, record_property, once):
    note = "import json; from simcuda.nccl import collectives as c\n"
    note += "print(json.dumps([[name, str(dtype)] for name, dtype, _ in c]), file=open('collectives', 'a'))"
    spies = [
        {"at": "headway.learner.learner:Learner.gradient", "do": note, "rank": "0", "after": after}
        for after in (False, True)
    ]
    spies.append({"at": PASS, "do": "pass", "rank": "0", "times": 99})
    cluster, memory = {"learners": 2, "shard": True}, {"micro_batch_tokens": 20}
    memory |= {} if once else {"reduce_once": False}
    command = project.run(cluster=cluster, memory=memory, lora={"rank": 0}, steps=1, faults=spies)
    before, after = map(json.loads, (project.folder / "collectives").read_text().splitlines())
    gathers, reductions = ([x for name, x in after[len(before) :] if word in name] for word in ("gather", "scatter"))
    micro_batches = command.fired().count("#2")
    record_property(
        "FSDP reductions in an update", f"{len(reductions)} for 3 modules and {micro_batches} micro-batches"
    )
    assert micro_batches > 1
    assert (set(gathers), reductions) == ({"torch.bfloat16"}, ["torch.float32"] * 3 * (1 if once else micro_batches))
    assert features_on(project) == EVERYTHING - {"fused_lora"}


@pytest.mark.parametrize("shard", sample_of([False, True], True))
def test_a_hung_kernel_names_its_rank_and_not_the_one_that_waits(project, two_gpus, sim, shard):
    """The host of rank 1 goes on launching, collectives and all. Rank 0 stops at the first that needs rank 1."""
    hang = {"at": PASS, "do": HANG, "rank": "1"}
    slow_nccl = {"at": "headway.distributed.process_group:ProcessGroup.sum", "do": "time.sleep(6)", "rank": "1"}
    options = {"deadlines": {"stall": 4}, "recovery": {"restarts": 0}, "faults": [hang, slow_nccl]}
    project.run(code=3, cluster={"learners": 2, "shard": shard}, features={"paged_cache": False}, **options)
    incident = project.incident("gave-up-learner")
    assert "The learner (rank 1, pid" in incident and "while learning" in incident
    assert "the learner (rank 0, pid" in incident.partition("The other ranks")[2]


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_the_run_goes_on(project, two_gpus):
    project.run(
        cluster={"learners": 2}, faults=[{"at": PASS, "do": STOP, "call": 2, "rank": "1"}], deadlines={"stall": 8}
    )
    assert "The learner (rank 1, pid" in project.incident("learner-frozen")


def test_vllm_gets_every_shared_gpu_and_the_memory_that_the_learners_leave(project, two_gpus, sim):
    fake = ["env", "SIMCUDA=0", sys.executable, str(Path(models.__file__).with_name("fake_vllm.py"))]
    project.run(sampler={"name": "vllm", "command": fake}, max_prompt_tokens=100, steps=1, dtype="float16")
    starts = [json.loads(line) for line in (project.folder / "vllm-starts").read_text().splitlines()]
    assert sorted(start["gpus"] for start in starts) == ["0", "1"]
    assert {"--gpu-memory-utilization=0.87", "--max-model-len=108", "--enable-sleep-mode"} < set(starts[0]["flags"])
    log = [line.split() for line in (project.folder / "vllm-log").read_text().splitlines()]
    paths = [path for socket, path in log if socket == log[0][0] and path != "/v1/completions"]
    assert paths == ["/sleep?level=1", "/wake_up", "/v1/load_lora_adapter", "/sleep?level=1"]
    assert project.metrics[0]["sampler_gap"] < 0.01
    assert "paged_cache" not in features_on(project)


@pytest.mark.skipif(not shutil.which("vllm"), reason="needs vLLM")
@pytest.mark.parametrize("rank", [16, 0])
def test_vllm_shares_the_gpu_by_sleeping(project, tmp_path, rank):
    model = shapes.write("tiny", str(tmp_path / "model"))
    sampler = {"name": "vllm", "args": ["--enforce-eager"]}
    project.run(model=model, device="cuda:0", sampler=sampler, lora={"rank": rank}, optimizer={"lr": 1e-4})
    assert all(line.get("sampler_gap", 0) < 0.1 for line in project.metrics)
    assert project.incidents == []
