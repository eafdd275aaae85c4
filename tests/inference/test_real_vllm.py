"""`make test-vllm`: a real vLLM server, in a network namespace. VLLM_PYTHON names the Python that has it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

import headway
from bench import rewards, workloads
from headway.store.journal import Journal
from kit import lag, models, runs
from kit.netns import Namespace
from kit.pictures import QUESTION
from kit.runs import until
from kit.vision import png

pytestmark = [pytest.mark.slow, pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="VLLM_PYTHON is not set")]
COMMAND = [os.environ.get("VLLM_PYTHON", ""), "-m", "vllm.entrypoints.launchers.api_server.entry"]
SAMPLER = {
    "name": "vllm",
    "command": COMMAND,
    "args": ["--enforce-eager"],
}
ENV = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
}


@pytest.fixture
def offline():
    made = Namespace("vllm")
    yield {"prefix": made.enter, "env": ENV | {"GLOO_SOCKET_IFNAME": "lo"}}
    made.close()


def test_smollm2_learns_sums_through_a_killed_and_a_frozen_server(project, offline, monkeypatch):
    monkeypatch.setattr(runs, "PATIENCE", 900)  # on a slow CPU, vLLM takes minutes to start and to evaluate
    workloads.write(project.folder)
    settings = {
        "model": snapshot_download(workloads.MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]),
        "data": "sums.jsonl",
        "rewards": [f"{rewards.__file__}:brief_and_right"],
        "eval": {"data": "sums_eval.jsonl", "limit": 50},
        "sampling": {"max_new_tokens": 16},
        "optimizer": {"lr": 3e-4},
    }
    sizes = {"steps": 6, "dtype": "auto", "prompts_per_step": 4, "group_size": 8}
    # With LoRA, a slow CPU takes longer than `stall` to prefill a whole step's prompts in one pass.
    sampler = SAMPLER | {"args": [*SAMPLER["args"], "--max-num-seqs=16"]}
    command = project.start(sampler=sampler, **settings | sizes | offline)
    for step, number, noticed_by in ((2, signal.SIGKILL, "SIGKILL"), (4, signal.SIGSTOP, "made no progress")):
        command.expect(f"step {step}/")
        server, struck_at = psutil.Process(command.pid("sampler")), time.time()
        for process in [server] if number == signal.SIGKILL else server.children(recursive=True):  # only its engine
            process.send_signal(number)
        noticed, resumed = (
            command.expect(pattern, struck_at) - struck_at for pattern in (noticed_by, f"step {step + 1}/")
        )
        print(f"\n{number.name}: noticed in {noticed:.1f} s, the next step in {resumed:.0f} s")
    command.finish()
    first, *steps = project.metrics
    print(f"held-out reward: {first['eval_reward']} to {steps[-1]['eval_reward']}")
    assert steps[-1]["eval_reward"] > 0.65
    assert all(line.get("sampler_gap", 0) < 0.1 for line in steps)
    assert command.output.count("Restarting it") == 2


@pytest.mark.parametrize("rank", [8, 0], ids=["an adapter", "full weights"])
def test_weights_change_in_mid_reply_through_a_kill(project, offline, tmp_path, rank):
    model = models.write(tmp_path / "model", hidden_size=128, num_attention_heads=2, num_key_value_heads=2)
    settings = {"model": model, "lora": {"rank": rank}, "max_lag": 2, "steps": 10, "optimizer": {"lr": 1e-3}}
    settings |= {"sampling": {"max_new_tokens": 200}, "checkpoint": {"every": 1, "keep": 10}}
    command = project.start(sampler=SAMPLER, **settings | offline)
    command.expect("step 3/")
    os.kill(command.pid("sampler"), signal.SIGKILL)
    command.finish()
    assert command.output.count("Restarting it") == 1
    lag.assert_each_prompt_once_and_in_time(project, max_lag=2)
    lag.assert_tokens_know_their_version(project)
    print(f"\n{len(lag.of_several_versions(project))} of 80 replies have tokens of several versions")


def test_full_weights_reach_it_and_the_stand_in_answers_as_it_does(project, offline, tmp_path):
    """Greedy evaluation makes both servers' replies comparable, token for token and log-prob for log-prob."""
    model = models.write(tmp_path / "model", hidden_size=128, num_attention_heads=2, num_key_value_heads=2)
    settings = {
        "model": model,
        "lora": {"rank": 0},
        "steps": 2,
        "eval": {"data": "data.jsonl"},
        "optimizer": {"lr": 1e-3},
    }
    settings["sampling"] = {"max_new_tokens": 8, "temperature": 0.7, "eos_token_ids": list(range(3, 40))}
    fake = {"name": "vllm", "command": [sys.executable, str(Path(models.__file__).with_name("fake_vllm.py"))]}
    opened = []
    for out, sampler in (("real", SAMPLER), ("fake", fake)):
        project.run(out=out, sampler=sampler, **settings | offline)
        opened.append(headway.open_run(project.folder / out))
        assert all(line["sampler_gap"] < 1e-3 for line in opened[-1].metrics()[1:])
    for real, imitation in zip(*(run.episodes(0, held_out=True) for run in opened), strict=True):
        assert (real.token_ids, real.finish) == (imitation.token_ids, imitation.finish)
        assert real.sampler_logprobs == pytest.approx(imitation.sampler_logprobs, abs=1e-3)


def test_smolvlm_reads_pictures_with_the_learners_tokens_and_log_probs(project, offline):
    """The server's tokens are compared with headway's at every request. Without the option, there would be more."""
    for n in range(3):
        (project.folder / f"{n}.png").write_bytes(png(n, 64, 48))
    images = [["0.png"], [], ["1.png", "2.png"], ["2.png"]]
    project.write_rows("data.jsonl", [{"prompt": QUESTION, "images": own} for own in images])
    settings = {
        "model": snapshot_download(
            "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
        ),
        "images": {"processor": {"do_image_splitting": False}},
        "sampling": {"max_new_tokens": 6, "stop": ["\n"]},
        "max_prompt_tokens": 256,
        "deadlines": {"stall": 120},
    }
    project.run(sampler=SAMPLER, steps=2, group_size=2, shuffle=False, **settings | offline)
    print([line["sampler_gap"] for line in project.metrics])
    assert project.incidents == []
    assert all(line["sampler_gap"] < 0.02 for line in project.metrics)


def test_a_real_server_teaches_as_the_same_model_does_in_headway(project, offline):
    model = snapshot_download(workloads.MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    flags = ["--model", model, "--host", "127.0.0.1", "--port", "8011", "--dtype", "float32", "--enforce-eager"]
    quiet = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    with (log := project.folder / "server.log").open("w") as output:
        server = subprocess.Popen(
            [*offline["prefix"], *COMMAND, *flags, "--max-model-len", "512"],
            env=os.environ | offline["env"] | quiet,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        until(lambda: "startup complete" in log.read_text() or server.poll(), "the server")
        teacher = {"teacher": "http://127.0.0.1:8011/v1", "rewards": None, "steps": 3, "optimizer": {"lr": 1e-3}}
        assert "another vocabulary" in project.run(**teacher, **offline, code=2).output
        project.run(model=model, **offline)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait(10)
    for group in Journal(project.out).groups(1):  # at step 1 the student is the teacher
        for completion in group.completions:
            assert abs(completion.teacher_logprobs - completion.logprobs).max() < 1e-3
    assert all(line["teacher_kl"] is not None for line in project.metrics)
