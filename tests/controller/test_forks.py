"""`fork`: a new run from a step of another."""

import shutil
from pathlib import Path

import pytest
import tomli_w

import headway
from headway.store import inheriting
from kit import inline
from kit.runs import KILL, adapter, history, sample_of, weights

HIGH = "def high(completion_ids): return [sum(n > 190 for n in ids) / len(ids) for ids in completion_ids]\n"


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def assert_same_as_parent(child, parent, step):
    assert weights(child) == weights(parent)
    (final,) = parent.glob("final/*.safetensors")
    assert (child / "final" / final.name).read_bytes() == final.read_bytes()
    assert [line for line in history(child) if line["step"] > step] == [x for x in history(parent) if x["step"] > step]


@pytest.mark.parametrize("step", sample_of([0, 1, 3, 4], 3, 4))  # only 2, 4 and 6 have a checkpoint
def test_a_fork_with_nothing_changed_ends_as_its_parent_did_and_leaves_that_untouched(finished, step):
    before = contents(finished.out)
    output = finished.here("train", "--fork", f"run@{step}", "--out", "child")
    assert f"at step {step}: nothing has changed" in output
    assert ("Replaying" in output) == (step % 2 == 1)
    assert_same_as_parent(finished.folder / "child", finished.out, step)
    assert contents(finished.out) == before


CARRIED = {  # each has state beside the weights
    "ppo": {"algorithm": {"name": "ppo", "reward_scale": "running", "epochs": 2}, "kl": {"coef": 0.1, "target": 0.01}},
    "whole": {"lora": {"rank": 0}, "kl": {"coef": 0.1}, "eval": {"share": 0.2, "every": 2}},
    "two learners": {"cluster": {"learners": 2}},
}


@pytest.mark.parametrize("case", sample_of(list(CARRIED), "ppo"))
def test_the_critic_the_reference_and_the_adaptive_kl_come_along(project, case):
    train = project.run if "cluster" in CARRIED[case] else project.here
    train(**CARRIED[case])
    train(fork="run@3", out="child")
    assert_same_as_parent(project.folder / "child", project.out, 3)


def test_a_fork_replays_under_its_parents_settings_and_goes_on_under_its_own(finished):
    (finished.folder / "other.py").write_text(HIGH)
    changes = ["--rewards", "other.py:high", "--sampling.temperature", "0.7", "--kl.coef", "0.1", "--steps", "9"]
    output = finished.here("train", "--fork", "run@3", "--out", "child", *changes, "--checkpoint.keep", "1")
    assert "sampling.temperature was 1.0 and is now 0.7" in output
    child = headway.open_run(finished.folder / "child")
    assert [line["step"] for line in child.metrics()] == list(range(3, 10))
    assert all("rewards/high" in line and line["kl"] for line in child.metrics()[1:])
    assert [episode.prompt for episode in child.episodes(4)] == [
        x.prompt for x in headway.open_run(finished.out).episodes(4)
    ]

    for run in ("run", "child"):
        finished.here("export", run, f"{run}-3", "--checkpoint", "3")
    assert adapter(finished.folder / "child-3") == adapter(finished.folder / "run-3")

    shutil.rmtree(finished.out)  # it resumes without its parent
    assert "Resuming after step 9" in finished.here("train", "--fork", "run@3", "--out", "child", *changes[:-1], "10")
    finished.here("train", "--fork", "child@5", "--out", "grandchild", "--steps", "10")
    assert weights(finished.folder / "grandchild") == weights(child.path)
    assert "its steps are 3 to 10" in finished.here("train", "--fork", "child@2", "--out", "early", code=2)


def test_other_data_is_taken_from_its_beginning_and_the_first_weights_are_evaluated(finished):
    finished.write_rows("new.jsonl", [{"prompt": f"New {n}"} for n in range(4)])
    held_out = {"data": "data.jsonl", "every": 100}
    assert "from its beginning" in finished.here(
        fork="run@4", out="child", data="new.jsonl", shuffle=False, eval=held_out
    )
    child = headway.open_run(finished.folder / "child")
    assert [episode.prompt for episode in child.episodes(5)][::4] == ["New 0", "New 1"]
    assert [line["step"] for line in child.metrics() if "eval_reward" in line] == [4, 6]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--fork run@9", "its steps are 1 to 6"),
        ("--fork run@x", 'no checkpoint "x"'),
        ("--fork run", "Raise `steps`"),
        ("--fork nowhere@1", "is not a headway run"),
        ("--fork run@2 --lora.rank 4", "lora.rank was 16 and is now 4"),
        ("--fork run@2 --images.train_encoder true", "images.train_encoder was false"),
        ("--fork run@2 --algorithm ppo", "the critic is not the same"),
        ("--fork run@2 --algorithm sft", "only one of the two is supervised"),
        ("--fork run@2 --out run", "needs a folder of its own"),
    ],
)
def test_what_cannot_be_forked_is_refused_and_leaves_no_folder(finished, words, error):
    out = [] if "--out" in words else ["--out", "child"]
    assert error in finished.here("train", *words.split(), *out, code=2)
    assert not (finished.folder / "child").exists()


def test_another_model_or_another_origin_is_refused(finished, tiny):
    model = finished.settings["model"]
    assert "model is not the same" in finished.here(fork="run@2", out="child", model=tiny(seed=1), code=2)
    assert "fork      of" in finished.here("check", "run.toml", model=model, steps=3)
    finished.here()
    for other in ("run@4", "run@last"):
        assert "@2 and is now" in finished.here(fork=other, steps=6, code=2)
    assert "is now not set" in finished.here(fork=None, code=2)


@pytest.mark.slow
def test_damage_in_the_parent_is_worked_round_or_named(finished):
    (finished.out / "checkpoints/step-4/checkpoint.json").write_text("{}")
    before = contents(finished.out)
    finished.here(fork="run@4", out="child")
    assert_same_as_parent(finished.folder / "child", finished.out, 4)
    assert contents(finished.out) == before
    (finished.out / "episodes/step-000003.parquet").write_text("torn")
    assert "Step 3 of the journal is missing" in finished.here(out="second", code=2)

    shutil.rmtree(finished.folder / "child/checkpoints")
    (finished.folder / "child/checkpoints/step-4").mkdir(parents=True)
    assert "Fork" in finished.here(out="child", steps=8, code=2)


@pytest.mark.slow
def test_a_reward_from_python_must_be_given_again(project):
    def short(completions):
        return [-len(text) for text in completions]

    given = project.settings | {"data": ["a", "b"], "rewards": [short], "out": project.out, "steps": 2}
    child = {"fork": f"{project.out}@1", "out": project.folder / "child"}
    with inline.running():
        headway.train(**given)
        with pytest.raises(headway.InputError, match="Give it again: data, rewards"):
            headway.train(**child)
        headway.train(**child, data=["a", "b"], rewards=[short])
    assert_same_as_parent(child["out"], project.out, 1)


@pytest.mark.parametrize("at", sample_of(["learner.learner:Learner.update", "store.checkpoints:Checkpoints.commit"]))
def test_a_kill_while_the_step_is_rebuilt_changes_nothing(finished, at):
    finished.run(fork="run@3", out="child", faults=[{"at": f"headway.{at}", "do": KILL}])
    assert_same_as_parent(finished.folder / "child", finished.out, 3)


def test_what_is_given_replaces_only_what_it_must(finished):
    stored = headway.open_run(finished.out).config
    stored |= {"eval": {"share": 0.2, "sets": {"old": "/old.jsonl"}}, "teacher": {"model": "big", "weight": 0.1}}
    (finished.out / "config.toml").write_text(tomli_w.dumps(stored))
    given = {"model": "moved", "eval": {"sets": {"new": "/new.jsonl"}}, "teacher": "http://127.0.0.1:9"}
    config = inheriting.load(None, {"fork": f"{finished.out}@2", "out": finished.folder / "child", **given})
    assert (config.eval.share, list(config.eval.sets)) == (0.2, ["old", "new"])
    assert (config.teacher.model, config.teacher.weight) == (None, 0.1)
    assert (config.model, config.optimizer.lr) == ("moved", 1e-2)


@pytest.mark.slow
def test_training_on_what_the_parent_held_out_is_warned_of(project):
    project.here(eval={"share": 0.3}, steps=2)
    assert "its parent held out" not in project.here(fork="run@1", out="same")
    assert "its parent held out" in project.here(out="child", eval=None)
    assert "Set `steps`" in project.here(out="endless", steps=None, code=2)


@pytest.mark.slow
def test_the_first_evaluation_outlasts_the_journals_limit(finished):
    tight = {"journal_gb": 1e-9, "every": 1, "keep": 1}
    finished.here(fork="run@2", out="child", eval={"data": "data.jsonl", "every": 1}, checkpoint=tight)
    assert len(headway.open_run(finished.folder / "child").episodes(2, held_out=True)) == 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "sft", "teacher"])
def test_other_kinds_of_run_fork_to_the_bit_too(project, tiny, kind):
    (project.folder / "rows.py").write_text("def rows():\n    yield from (f'Row {n}' for n in range(99))\n")
    given = {
        "stream": {"data": "rows.py:rows"},
        "sft": {"algorithm": "sft", "completion_column": "n", "rewards": None, "group_size": None},
        "teacher": {"teacher": tiny(seed=1), "rewards": None, "group_size": 1},
    }
    project.here(**given[kind])
    assert "no effect, because a stream" not in project.here("train", "--fork", "run@3", "--out", "child")
    assert_same_as_parent(project.folder / "child", project.out, 3)


@pytest.mark.slow
def test_a_run_object_stands_for_its_folder_and_a_stream_is_known_by_its_rows(project):
    def rows(word):
        return (f"{word} {n}" for n in range(99))

    given = project.settings | {"rewards": ["length"], "steps": 1, "eval": {"sets": {"own": ["a", "b"]}}}
    with inline.running():
        parent = headway.train(**given | {"data": rows("Old"), "out": project.out})
        child = headway.train(fork=parent, data=rows("New"), eval=None, steps=2, out=project.folder / "child")
        assert child.episodes(2)[0].prompt == "New 0"
        assert not [each for each in child.status()["incidents"] if "stream" in Path(each["file"]).name]
        headway.train(**given | {"model": child, "teacher": parent, "data": ["c"], "out": project.folder / "next"})
        headway.export(parent, project.folder / "exported")
        with pytest.raises(headway.InputError, match="came from Python"):
            headway.evaluate(parent)
        assert headway.evaluate(parent, against=child, data=["d"])["comparison"]["overall"]["prompts"] == 1
