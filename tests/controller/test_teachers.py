"""On-policy distillation, from a model that headway loads and from a stand-in for vLLM."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import headway
from headway.store.journal import Journal
from headway.types import Score
from kit import models
from kit.local import Local, assert_same_gradient, group, reply
from kit.runs import await_listener, free_port, history, weights


@pytest.fixture(scope="module")
def teacher(tiny, tmp_path_factory):
    """A wider model than the student, with strong opinions."""
    folder = tmp_path_factory.mktemp("teacher")
    model = transformers.AutoModelForCausalLM.from_pretrained(models.write(folder, seed=1, hidden_size=64))
    with torch.no_grad():
        model.model.embed_tokens.weight += 3  # so that they depend little on what came before
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def serve(project, monkeypatch):
    monkeypatch.setenv("PASS_PHRASE", "open-sesame")
    servers = []

    def serve(model, *more):
        flags = [f"--model={model}", f"--port={(port := free_port())}", *more]
        command = [sys.executable, str(Path(models.__file__).with_name("fake_vllm.py")), *flags]
        servers.append(subprocess.Popen(command, cwd=project.folder))
        await_listener(port)
        return f"http://127.0.0.1:{port}/v1"

    yield serve
    for server in servers:
        server.kill()
        server.wait(10)


def logprobs_under(model, prompt, ids, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(ids)), torch.tensor(ids).long()]


def assert_graded_by(teacher, run, temperature=1.0):
    model = transformers.AutoModelForCausalLM.from_pretrained(teacher).requires_grad_(False)
    gaps = []
    for each in Journal(run).groups(1):
        for completion in each.completions:
            wanted = (
                logprobs_under(model, each.task.prompt_ids, completion.ids, temperature).numpy() * completion.sampled
            )
            np.testing.assert_allclose(completion.teacher_logprobs, wanted, atol=1e-4)
            gaps += (completion.logprobs - wanted)[completion.sampled].tolist()
    assert headway.open_run(run).metrics()[0]["teacher_kl"] == pytest.approx(np.mean(gaps), abs=1e-4)


def test_a_teacher_alone_draws_the_student_towards_it(project, teacher):
    sampling = {"max_new_tokens": 8, "temperature": 0.8}
    sizes = {"steps": 20, "prompts_per_step": 16, "group_size": 1, "lora": {"rank": 0}, "checkpoint": {"every": 4}}
    output = project.here(teacher=teacher, rewards=None, sampling=sampling, **sizes)
    assert f"The teacher is {teacher}" in output
    assert "equal rewards" not in output
    assert_graded_by(teacher, project.out, temperature=0.8)
    kl = [line["teacher_kl"] for line in project.metrics]
    assert np.mean(kl[-3:]) < 0.7 * np.mean(kl[:3])
    project.here("export", "run", "rebuilt", "--checkpoint", "19", "--verbose")  # from the journal, with no teacher
    project.here("eval", "run", "--data", "data.jsonl", "--rewards", "length")
    assert "teacher has been removed" in project.here(teacher=None, rewards=["length"], group_size=2, steps=21, code=2)


@pytest.mark.parametrize("rewards", [[1.0, 0.0, None], None], ids=["with rewards", "alone"])
def test_the_gradient_is_that_of_the_rewards_plus_the_weighted_log_ratio(tiny, rewards):
    local = Local(tiny(), teacher={"model": "t", "weight": 0.3}, lora={"rank": 0}, algorithm={"importance_cap": 0})
    random = np.random.default_rng(0)
    replies = [reply(random.integers(3, 250, n)) for n in (2, 7, 4)]
    replies = [replace(each, teacher_logprobs=-9 * random.random(len(each.ids), np.float32)) for each in replies]
    made = group([5, 6, 7], replies, rewards or [0, 0, 0])
    _, ours = local.teach([made if rewards else replace(made, scores=[Score(total=None)] * 3)])

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    taught = list(zip(replies, [0.5, -0.5] if rewards else [0, 0, 0], strict=False))  # a failed reward leaves one out
    loss = 0
    for each, advantage in taught:
        advantages = torch.tensor(advantage + 0.3 * (each.teacher_logprobs - each.logprobs))
        loss -= (advantages * logprobs_under(model, [5, 6, 7], each.ids)).sum()
    (loss / sum(len(each.ids) for each, _ in taught)).backward()
    assert_same_gradient(ours, {f"policy.{name}": p.grad for name, p in model.named_parameters()})


@pytest.mark.slow
def test_only_the_models_own_turns_are_graded(calling, tmp_path):
    project = calling(models.call("look"))
    (project.folder / "tools.py").write_text('def look() -> str:\n    """Look."""\n    return "xx"\n')
    teacher = models.write_caller(tmp_path / "teacher", models.call("look"), eager=True)
    project.here(teacher=teacher, tools=["tools.py:look"], steps=1)
    assert project.metrics[0]["tool_calls"]
    assert_graded_by(teacher, project.out)


@pytest.mark.slow
def test_a_server_teaches_the_same_and_its_outage_is_waited_out(project, teacher, serve):
    project.here(teacher=teacher, out="local", steps=3)
    down = (
        "open('vllm-mode', 'w').write('down'); import threading; threading.Timer(2, os.remove, ['vllm-mode']).start()"
    )
    faults = [{"at": "headway.controller.teachers.teacher:Teacher.grade", "call": 2, "do": down}]
    served = {"url": serve(teacher, "--api-key=open-sesame"), "concurrency": 2}
    assert "set teacher.key_env" in project.here(teacher=served, out="run", code=2)
    output = project.run(teacher=served | {"key_env": "PASS_PHRASE"}, out="run", faults=faults).output
    assert "is back after" in output
    assert_graded_by(teacher, project.out)
    for served, local in zip(history(project.out), history(project.folder / "local"), strict=True):
        assert served["teacher_kl"] == pytest.approx(local["teacher_kl"], abs=1e-3)
    assert weights(project.out).keys() == weights(project.folder / "local").keys()


@pytest.fixture
def stranger(tmp_path):
    """A model of the same size whose tokenizer gives two tokens each other's ids."""
    folder = Path(models.write(tmp_path / "stranger"))
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"x"', '"\0"').replace('"y"', '"x"').replace('"\0"', '"y"'))
    return str(folder)


def test_a_teacher_that_cannot_read_the_students_tokens_is_refused(project, stranger, tiny):
    assert "2 of 262 differ, such as 'x'" in project.here(teacher=stranger, code=2)
    assert "reads at most 32 tokens" in project.here(teacher=tiny(max_position_embeddings=32), code=2)
    assert not project.out.exists()


@pytest.mark.slow
def test_so_is_such_a_server_and_one_that_is_not_there(project, stranger, serve):
    url = serve(stranger)
    assert "another vocabulary" in project.here(teacher=url, code=2)
    assert 'has no model "big"' in project.here(teacher={"url": url, "model": "big"}, code=2)
    assert "could not be reached" in project.here(teacher=f"http://127.0.0.1:{free_port()}", code=2)


def test_check_tries_the_teacher_and_counts_its_memory(project, teacher):
    output = project.here("check", "run.toml", teacher=teacher)
    assert "teacher_kl = " in output
    assert "(teacher " in output


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"teacher": {"weight": 2}}, "give model, or the url"),
        ({"teacher": "http://127.0.0.1:1", "sampling": {"temperature": 0.7}}, "only at temperature 1"),
        ({"teacher": "t", "algorithm": "dapo"}, "a teacher can still teach"),
        ({"teacher": "t", "rewards": None, "eval": {"share": 0.2}}, "eval needs rewards"),
        ({"teacher": "t", "algorithm": "sft"}, "Remove teacher"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, given, error):
    assert error in project.here(**given, code=2)
