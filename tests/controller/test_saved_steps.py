"""A run knows what it is: which step `eval` and `export` take, and which model, code and settings go with it."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

import headway
from kit.runs import KILL, STOPPABLE, adapter, history, sample_of, weights


@pytest.fixture
def stopped(project):
    """Stopped after step 6 of 9, with its only checkpoint at step 4."""
    project.reward(STOPPABLE)
    project.stop_after(6, steps=9, checkpoint={"every": 4})
    assert [path.name for path in project.out.glob("checkpoints/*")] == ["step-4"]
    return project


@pytest.fixture
def own_model(project):
    """The project's model, copied so that a test may change it."""
    folder = shutil.copytree(project.settings["model"], project.folder / "base")
    project.settings["model"] = str(folder)
    return folder


def alter(model, name="model.layers.1.self_attn.v_proj.weight"):
    """Change one layer in place, as merging a small adapter over the original would."""
    tensors = safetensors.numpy.load_file(path := Path(model) / "model.safetensors")
    data = safetensors.numpy.save(tensors | {name: -tensors[name]}, metadata={"format": "pt"})
    with path.open("r+b") as file:
        file.write(data)


def evaluate(project, *words):
    output = project.here("eval", "run", "--data", "data.jsonl", "--json", *words)
    return json.loads(output[output.index("{\n") :])


def test_export_of_a_stopped_run_gives_its_last_step(stopped, unbroken):
    status = (stopped.out / "status.json").read_bytes()
    (stopped.folder / "rewards.py").rename(stopped.folder / "away.py")  # a replay needs neither rewards nor data
    (stopped.folder / "data.jsonl").rename(stopped.folder / "away.jsonl")
    stopped.here("export", "run", "exported")
    assert adapter(stopped.folder / "exported") == adapter(unbroken.out / "final")
    assert weights(stopped.out) == weights(unbroken.out)
    assert (stopped.out / "status.json").read_bytes() == status


def test_eval_of_a_stopped_run_scores_its_last_step_and_names_it(stopped, finished):
    result = evaluate(stopped)
    assert result["replies"] == evaluate(finished)["replies"] != evaluate(stopped, "--checkpoint", 4)["replies"]
    assert (result["step"], Path(result["checkpoint"]).name) == (6, "step-6")


def test_a_step_that_cannot_be_rebuilt_is_refused_and_not_replaced_by_another(stopped):
    (stopped.out / "episodes" / "step-000005.parquet").write_bytes(b"torn")
    assert "Step 5 of the journal is missing, thinned or damaged" in stopped.here("export", "run", "a", code=2)
    (stopped.out / "episodes" / "step-000005.parquet").unlink()
    assert "checkpoints of the steps [4]" in stopped.here("export", "run", "a", code=2)
    assert "its steps are 1 to 6" in stopped.here("export", "run", "a", "--checkpoint", 7, code=2)


def test_a_replay_that_learns_something_else_is_named(project):
    parts = project.folder / "parts.py"
    parts.write_text("def centre(rewards): return rewards - rewards.mean()")
    project.here(algorithm={"advantage": "parts.py:centre"}, steps=2)
    parts.write_text("def centre(rewards): return 3 * (rewards - rewards.mean())")
    assert "Replaying step 1 gave a gradient of norm" in project.here("export", "run", "a", "--checkpoint", 1)


def test_a_finished_run_is_not_passed_off_as_another(finished):
    output = finished.here("train", "run.toml", "--optimizer.lr", 0.5, code=2)
    assert "already done its 6 steps, but not like this: optimizer.lr was 0.01 and is now 0.5" in output
    output = finished.here("train", "run.toml", "--deadlines.stall", 99)
    assert "Already finished" in output
    assert "warning: No step is left, so this has no effect: deadlines.stall" in output
    finished.here(steps=7)
    finished.reward("def low(completion_ids): return [-x for x in plain(completion_ids)]")
    assert "the reward code has changed" in finished.here(code=2)
    assert "the reward code has changed" in finished.here("eval", "run", "--data", "data.jsonl")
    assert headway.open_run(finished.out).status()["state"] == "finished"


def test_even_a_quiet_resume_says_that_the_learning_rate_changed(finished):
    output = finished.here("train", "run.toml", "--optimizer.lr", 0.5, "--steps", 7, "--quiet")
    assert "warning: From here on the run is not as it began: optimizer.lr was 0.01 and is now 0.5" in output


def test_a_best_checkpoint_that_is_worse_than_the_start_is_named(project):
    project.reward("def low(completion_ids, trainer_state): return [-trainer_state.global_step] * len(completion_ids)")
    project.here(steps=2, eval={"data": "data.jsonl", "every": 1})
    output = project.here("export", "run", "best", "--checkpoint", "best")
    assert "warning: The best checkpoint, step 1, scored -1: below the starting model's 0" in output

    result = project.here("eval", "run", "--json")  # a reward is told the step that is being scored
    assert json.loads(result[result.index("{\n") :])["reward"] == project.metrics[-1]["eval_reward"] == -2
    project.write_rows("data.jsonl", [{"prompt": "Other"}])
    assert "the held-out data has changed" in project.here("eval", "run")


def test_another_base_model_is_refused_until_it_is_named(project, own_model):
    project.here(steps=2)
    original = shutil.copytree(own_model, project.folder / "original")
    alter(own_model)
    for words in (("export", "run", "a", "--merge"), ("eval", "run", "--data", "data.jsonl")):
        assert "are not those that the run was trained on" in project.here(*words, code=2)
    assert "model is not the same" in project.here(steps=3, code=2)
    assert "warning" not in project.here("eval", "run", "--data", "data.jsonl", "--model", original)
    assert "Using it as asked" in project.here("eval", "run", "--data", "data.jsonl", "--model", own_model)

    template = original / "chat_template.jinja"
    template.write_text(template.read_text() + " ")
    assert "the model's chat_template.jinja has changed" in project.here(model=str(original))


def test_overwriting_the_base_model_does_not_reach_a_running_learner(project, own_model, unbroken):
    project.reward(
        "def low(completion_ids):\n"
        "    with open('base/model.safetensors', 'r+b') as file: file.seek(20_000); file.write(bytes(200_000))\n"
        "    return plain(completion_ids)"
    )
    project.here()
    assert history(project.out) == history(unbroken.out)


EDITS = {
    "learner": ("The model in", "open('base/model.safetensors', 'ab').write(bytes(999))"),
    "controller": ("the reward code has changed", "open('rewards.py', 'a').write('low = lambda completions: 100')"),
}
STRIKE_AT = {"learner": "headway.learner.learner:Learner.update", "controller": "headway.store.journal:Journal.write"}


@pytest.mark.parametrize("role", sample_of(list(EDITS), "learner"))
def test_a_restart_takes_up_nothing_that_changed_in_mid_run(project, own_model, role):
    """And since training had begun, the refusal is the run's status, and `notify` hears of it."""
    project.here(steps=2)
    said, edit = EDITS[role]
    fault = {"at": STRIKE_AT[role], "call": 2, "do": f"{edit}; {KILL}"}
    command = project.run(steps=6, faults=[fault], notify={"command": ["sh", "-c", "cat > told.json"]}, code=2)
    status = headway.open_run(project.out).status()
    assert (status["state"], status["step"]) == ("failed", 3)
    told = json.loads((project.folder / "told.json").read_text())
    assert told["exit_code"] == 2
    assert all(said in text for text in (command.output, status["message"], told["text"]))
