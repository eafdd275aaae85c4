"""A command's own arguments and the settings may come in any order."""

import re
import shlex
import shutil

import pytest

import headway
from headway.cli import main
from kit.runs import weights


@pytest.fixture
def understood(monkeypatch):
    """understood(line) is what the command passes to the Python entrance."""
    calls = []
    for name in ("train", "evaluate"):
        monkeypatch.setattr(headway, name, lambda target, **options: calls.append((target, options)) or {})
    monkeypatch.setattr("headway.cli.eval_tables.text_of", str)

    def run(line):
        main.run(shlex.split(line))
        target, options = calls.pop()
        defaults = {"quiet": False, "verbose": False, "checkpoint": "last", "out": "runs/run"}
        return target, {name: value for name, value in options.items() if value != defaults.get(name)}

    return run


@pytest.mark.parametrize(
    ("line", "target", "settings"),
    [
        ("train --quiet --steps 5 run.toml", "run.toml", {"quiet": True, "steps": "5"}),
        ("train --steps 5 settings --quiet", "settings", {"quiet": True, "steps": "5"}),
        ("train --quiet --chat run.toml", "run.toml", {"quiet": True, "chat": True}),
        ("train --rewards math exact a.YML", "a.YML", {"rewards": ["math", "exact"]}),
        ("train a.toml --out b.toml --group-size=4", "a.toml", {"out": "b.toml", "group_size": "4"}),
        ("train --sampling.stop --- -x --sampling.stop ''", None, {"sampling": {"stop": ["---", "-x", ""]}}),
        ("train --recovery.failed_score -1e-3", None, {"recovery": {"failed_score": "-1e-3"}}),
        ("train --system_prompt '--be kind'", None, {"system_prompt": "--be kind"}),
        ("train --chat_template_args.x-y 1 --q", None, {"chat_template_args": {"x_y": 1}, "q": True}),
        ("train --data a.jsonl b.csv", None, {"data": {"a.jsonl": 1, "b.csv": 1}}),
        ("train --eval.data '[\"a.jsonl\"]'", None, {"eval": {"data": {"a.jsonl": 1}}}),
        ("eval --device cpu --checkpoint best run", "run", {"device": "cpu", "checkpoint": "best"}),
        ("eval --quiet run --eval.limit 2", "run", {"quiet": True, "eval": {"limit": "2"}}),
    ],
)
def test_a_command_line_means(understood, line, target, settings):
    assert understood(line) == (target, settings)


def test_a_stray_word_is_refused(understood):
    with pytest.raises(headway.InputError, match='"6" is not expected here'):
        understood("train run.toml --steps 5 6")


@pytest.mark.parametrize(
    ("value", "meant"), [("false", False), ("True", True), ("5", 5), ("0.5", 0.5), ("007", "007"), ("low", "low")]
)
def test_a_value_that_no_schema_reads_has_its_type(understood, value, meant):
    _, settings = understood(f"train --chat_template_args.x {value} --judge.args.x {value}")
    assert repr([settings["chat_template_args"]["x"], settings["judge"]["args"]["x"]]) == repr([meant] * 2)


def test_eval_names_its_checkpoint_and_export_finds_a_moved_model(project):
    model = shutil.copytree(project.settings["model"], project.folder / "model")
    project.here(model=str(model), steps=2)
    lines = [line.split() for line in project.here("eval", "run", "--data", "data.jsonl").splitlines()]
    assert ["checkpoint", str(project.out / "checkpoints" / "step-2")] in lines
    assert ["step", "2"] in lines

    model.rename(project.folder / "moved")
    project.here("export", "run", "merged", "--merge", "--model", "moved")
    assert (project.folder / "merged" / "model.safetensors").exists()


def test_verbose_traces_a_step_in_order_and_changes_nothing(project, unbroken):
    project.settings["rewards"] = [{"use": "rewards.py:low", "args": {"api_key": "hush-hush"}}]
    output = project.here("train", "run.toml", "--verbose")
    stages = re.findall(r"^debug \S+ controller\.[\w.]+: (sample|score|advantages|update):", output, re.M)
    assert stages == ["sample", "score", "score", "advantages", "update"] * 6  # each group is scored by itself
    assert re.search(r"waited [\d.]+ s for an update of step 6 from the learner", output)
    assert "hush-hush" not in output
    assert weights(project.out) == weights(unbroken.out)
    assert "debug " not in project.here(steps=7)
    assert "contradict" in project.here("train", "run.toml", "--verbose", "--quiet", code=2)
