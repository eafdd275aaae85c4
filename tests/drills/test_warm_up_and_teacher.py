"""Supervised and distilling runs through kills: each ends with the weights of an unbroken run."""

import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers

from headway.store.journal import Journal
from kit import models
from kit.runs import KILL, STOP, history, sample_of, until, weights

UPDATE = "headway.learner.learner:Learner.update"
GRADING = "headway.learner.learner:frozen_logprobs"
RECORDING = "headway.store.metrics:MetricsLog.append"


@pytest.fixture
def kind(request, project, tiny):
    if request.param == "sft":
        project.write_rows("data.jsonl", [{"prompt": f"Row {n} says", "completion": " ab" * n} for n in range(1, 11)])
        project.settings |= {"algorithm": "sft", "rewards": None, "group_size": None}
    else:
        project.settings |= {"teacher": tiny(seed=1), "rewards": None}
    project.here(out="unbroken")
    project.settings["out"] = "run"
    return request.param


def assert_as_unbroken(project):
    assert weights(project.out) == weights(project.folder / "unbroken")
    assert history(project.out) == history(project.folder / "unbroken")


@pytest.mark.parametrize("kind", sample_of(["sft", "distillation"], "sft"), indirect=True)
def test_a_killed_learner_a_killed_controller_and_a_killed_command(project, kind):
    faults = [
        {"at": UPDATE, "call": 2, "do": KILL},
        {"at": RECORDING, "call": 4, "do": KILL},
        {"at": RECORDING, "do": "args[1]['step'] == 5 and time.sleep(999)", "after": True, "times": 99},
    ]
    command = project.start(faults=faults, deadlines={"stall": 60})
    until(lambda: (project.out / "metrics.jsonl").exists() and len(project.metrics) == 5, "step 5")
    command.process.send_signal(signal.SIGKILL)
    assert command.finish(-signal.SIGKILL).output.count("Restarting it") == 2
    assert "Resuming after step 5" in project.here()
    assert_as_unbroken(project)


@pytest.mark.parametrize("kind", ["distillation"], indirect=True)
@pytest.mark.parametrize("how", sample_of(["killed", "frozen"], "killed"))
def test_a_lost_teacher_is_replaced_and_the_learner_is_not(project, kind, drill, how):
    command = project.run(faults=[{"at": GRADING, "call": 3, "do": KILL if how == "killed" else STOP}])
    drill(f"teacher {how}", command, r"The teacher \(pid .* while computing log-probs", within=10)
    assert [name.partition("-")[0] for name in project.incidents] == ["teacher"]
    assert_as_unbroken(project)


@pytest.mark.slow
def test_an_answer_that_nobody_waits_for_is_not_taken_for_the_next(project, tiny):
    """With a lag, a learner is lost while a slow teacher still grades the step that was sampled ahead."""
    faults = [
        {"at": GRADING, "call": 2, "do": "open('grading', 'w'); time.sleep(25)"},
        {"at": UPDATE, "do": f"while not os.path.exists('grading'): time.sleep(0.05)\n{KILL}"},
    ]
    sampler = {"name": "vllm", "command": [sys.executable, str(Path(models.__file__).with_name("fake_vllm.py"))]}
    teacher = tiny(seed=1)
    project.run(teacher=teacher, sampler=sampler, max_lag=1, steps=2, deadlines={"stall": 60}, faults=faults)
    model = transformers.AutoModelForCausalLM.from_pretrained(teacher).requires_grad_(False)
    for group in Journal(project.out).groups(2):
        for completion in group.completions:
            ids = torch.tensor([*group.task.prompt_ids, *completion.ids]).long()
            every = model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            assert every[-len(completion.ids) :].numpy() == pytest.approx(completion.teacher_logprobs, abs=1e-4)
