"""vLLM as the sampler, against a stand-in server. test_real_vllm.py has the real one."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import headway
from headway.inference.vllm.pieces import continued
from headway.types import Completion, VersionSpan
from kit import lag, models
from kit.pictures import with_pictures
from kit.runs import KILL, await_listener, free_port, sample_of

FAKE = [sys.executable, str(Path(models.__file__).with_name("fake_vllm.py"))]
OWN = {"name": "vllm", "command": FAKE}


def rows_of(project):
    run = headway.open_run(project.out)
    return [episode.row for step in range(1, run.step + 1) for episode in run.episodes(step)]


def asked(project):
    return [line.split() for line in (project.folder / "vllm-log").read_text().splitlines()]


def from_version(version, mode):
    """Put the server in this mode once that version has been published."""
    do = f"if args[1].version == {version} and not os.path.exists('told'):\n"
    do += f"    open('told', 'w'); open('vllm-mode', 'w').write({mode!r})"
    return [{"at": "headway.inference.vllm.replicas:Replicas.use", "do": do, "times": 99}]


@pytest.fixture
def users_server(project, monkeypatch):
    monkeypatch.setenv("PASS_PHRASE", "open-sesame")
    flags = [f"--model={project.settings['model']}", f"--port={(port := free_port())}", "--api-key=open-sesame"]
    server = subprocess.Popen([*FAKE, *flags], cwd=project.folder)
    await_listener(port)
    yield {"name": "vllm", "urls": [f"http://127.0.0.1:{port}/v1"], "key_env": "PASS_PHRASE"}
    server.kill()
    server.wait(10)


def test_full_weights_reach_a_paused_server_through_a_private_socket(project):
    """With a temperature and top-k, vLLM's log-probs are not comparable, and must not become importance weights."""
    sampling = {"max_new_tokens": 20, "temperature": 0.7, "top_k": 2, "stop": [*"QRSTU"]}
    mode = "from pathlib import Path; print(oct(Path(args[1]).parent.stat().st_mode), file=open('mode', 'w'))"
    faults = [{"at": "headway.inference.vllm.client:Client.__init__", "do": mode}]
    faults.append({"at": "headway.algorithms.objective:importance_weight", "do": "pass", "never": True})
    command = project.run(sampler=OWN, lora={"rank": 0}, steps=2, sampling=sampling, faults=faults)
    assert "There is no importance weight" in command.output
    assert all(line["grad_norm"] > 0 and "sampler_gap" not in line for line in project.metrics)
    paths = [path for _, path in asked(project) if path != "/v1/completions"]
    assert paths == ["/pause?mode=abort&clear_cache=true", "/collective_rpc", "/resume"] * 2
    assert (project.folder / "mode").read_text().strip() == "0o40700"
    assert not Path(asked(project)[0][0]).parent.exists()
    assert not (project.out / "sampler").exists()


def test_adapters_reach_every_replica_and_a_lost_ones_requests_go_to_another(project):
    command = project.run(
        sampler=OWN | {"replicas": 2}, deadlines={"stall": 4}, steps=8, faults=from_version(5, "deadlocks")
    )
    assert "made no progress for 4.0 s when asked for tokens" in command.output
    assert all(line["sampler_gap"] < 1e-4 for line in project.metrics)
    assert len({port for port, path in asked(project) if path == "/v1/load_lora_adapter"}) >= 2


@pytest.mark.parametrize("mode", sample_of(["dies while loading", "loses an acknowledgement", "aborts"], "aborts"))
def test_no_reply_comes_from_a_server_in_doubt(project, mode):
    project.run(sampler=OWN, deadlines={"stall": 4}, steps=3, faults=from_version(1, mode))
    assert [name.partition("-")[0] for name in project.incidents] == ["sampler"]
    assert all(line["sampler_gap"] < 1e-4 for line in project.metrics)
    assert all(sum(e.trained) == 8 or e.finish == "eos" for e in headway.open_run(project.out).episodes(2))


@pytest.mark.slow
def test_a_server_that_ignores_its_weights_or_the_temperature_is_found_out(project, users_server):
    warm = {"max_new_tokens": 8, "temperature": 0.5}
    assert "--logprobs-mode processed_logprobs" in project.run(code=2, sampler=users_server, sampling=warm).output
    output = project.run(code=2, sampling={"max_new_tokens": 8, "stop": [*"QRSTU"]}).output
    assert "vLLM takes 4 stop strings" in output and "start it with VLLM_MAX_STOP_STRINGS" in output
    command = project.run(code=3, sampling={"max_new_tokens": 8}, faults=from_version(1, "ignores weights"))
    assert "but does not use it" in command.output


def test_a_users_server_gets_its_key_few_requests_at_once_and_time_to_come_back(project, users_server):
    assert "answered 401" in project.here(sampler={"name": "vllm", "urls": users_server["urls"]}, code=2)
    project.reward(
        "def low(completion_ids, trainer_state):\n"
        "    if not os.path.exists('told'): open('told', 'w'); open('vllm-mode', 'w').write('down')\n"
        "    return plain(completion_ids)"
    )
    output = project.here(sampler=users_server | {"concurrency": 1}, steps=2, deadlines={"outage": 1}, code=3)
    assert "Gave up (deadlines.outage)" in output
    (project.folder / "vllm-mode").unlink()
    project.here()
    assert not (project.folder / "vllm-overlapped").exists()
    project.here(sampler=users_server, steps=3)
    assert (project.folder / "vllm-overlapped").exists()


def test_weights_change_in_mid_reply_and_a_resume_skips_no_prompt(project, users_server):
    crash = {"at": "headway.learner.learner:Learner.update", "do": KILL, "call": 5}
    held_out = {"data": "data.jsonl", "every": 4, "limit": 2}
    sampling = {"max_new_tokens": 70, "eos_token_ids": list(range(100, 104))}
    every_step = {"every": 1, "keep": 9}
    project.run(
        sampler=users_server, max_lag=2, faults=[crash], eval=held_out, sampling=sampling, checkpoint=every_step
    )
    lag.assert_each_prompt_once_and_in_time(project, max_lag=2)
    lag.assert_tokens_know_their_version(project)
    assert {episode.version for episode in headway.open_run(project.out).episodes(4, held_out=True)} == {4}


@pytest.mark.parametrize(("first", "second", "kept"), [("abc", "def", "abcdef"), ("a</", "x>b", "a</x>")])
def test_a_stop_string_across_two_versions_ends_the_reply(first, second, kept):
    def piece(text, version):
        ids = np.array(list(text.encode()), np.int32)
        fields = {"sampled": np.ones(len(ids), bool), "logprobs": np.zeros(len(ids)), "finish": "length"}
        return Completion(ids=ids, versions=(VersionSpan(0, version),), **fields)

    whole = continued(piece(first, 1), piece(second, 2), ["</x>"], lambda ids: bytes(ids).decode())
    assert bytes(whole.ids.tolist()).decode() == kept
    assert whole.finish == ("length" if kept == first + second else "stop")
    assert whole.versions == ((0, 1), (3, 2))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ({"command": ["no-vllm-here"]}, "pip install vllm"),
        ({"urls": ["http://127.0.0.1:9"]}, "127.0.0.1:9 could not be"),
    ],
)
def test_a_missing_server_is_bad_input(project, sampler, message):
    assert message in project.run(code=2, sampler={"name": "vllm"} | sampler).output


@pytest.mark.slow
def test_a_servers_context_is_read_and_named(project):
    output = project.run(code=2, sampler=OWN | {"args": ["--max-model-len=12"]}).output
    assert "reads at most 12 tokens, and a prompt with its reply may have 18. Lower max_prompt_tokens" in output


@pytest.mark.slow
def test_a_server_that_renormalises_its_logprobs_is_found_out(project):
    sampler = OWN | {"args": ["--logprobs-mode=processed_logprobs"]}
    output = project.run(code=2, sampler=sampler, sampling={"max_new_tokens": 8, "top_p": 0.9}).output
    assert "--logprobs-mode raw_logprobs" in output


def test_pictures_and_their_options_reach_the_server(project, tiny):
    with_pictures(project, tiny("idefics3"))
    project.here(sampler=OWN, steps=2, images={"processor": {"do_image_splitting": False}})
    assert all(line["sampler_gap"] < 1e-4 for line in project.metrics)
    assert [path for _, path in asked(project)].count("/inference/v1/generate") == 12  # three rows of four have one


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"), [("--mm-processor-kwargs={}", "made other tokens of a prompt"), (None, "answered 403")]
)
def test_a_server_that_treats_pictures_differently_is_refused(project, tiny, request, flag, message):
    with_pictures(project, tiny("idefics3"))
    sampler = OWN | {"args": [flag]} if flag else request.getfixturevalue("users_server")
    output = project.here(sampler=sampler, images={"processor": {"do_image_splitting": False}}, code=2)
    assert message in output
    assert "--enable-scale-out" in output
