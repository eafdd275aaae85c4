"""A run keeps the code that it began with, and knows when it is given other code."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from headway.config.functions import Function
from kit.runs import KILL, weights
from kit.scoring import Scoring

REWARD = """
import importlib, os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
import eager

def f(completions):
    from graders import lazy
    if completions == ["crash"] and not os.path.exists("crashed"):
        open("crashed", "w")
        os._exit(1)
    return [{} + eager.VALUE + lazy.VALUE + importlib.import_module("by" + "name").VALUE]
"""


def write_version(write, own=1, eager=10, lazy=100, by_name=1000):
    write("r.py", REWARD.format(own))
    for name, value in {"lib/eager.py": eager, "graders/lazy.py": lazy, "byname.py": by_name}.items():
        write(name, f"VALUE = {value}")


def test_a_replaced_worker_runs_the_code_that_the_run_began_with(tmp_path, write):
    write_version(write)
    with Scoring(tmp_path, rewards=["r.py:f"]) as scoring:
        assert scoring.totals(["a"]) == [1111]
        write_version(write, 20, 200, 2000, 20000)
        assert scoring.totals(["crash"]) == [1111]
    assert (tmp_path / "crashed").exists()
    assert scoring.notes.text.count("The run keeps the code that it began with") == 4


def test_a_module_that_the_reward_writes_is_read_afresh(tmp_path, write):
    write(
        "r.py",
        """
        import importlib, sys
        sys.dont_write_bytecode = True
        def f(completions):
            open("program.py", "w").write(completions[0])
            importlib.invalidate_caches()
            sys.modules.pop("program", None)
            return [importlib.import_module("program").x]
        """,
    )
    with Scoring(tmp_path, rewards=["r.py:f"]) as scoring:
        assert scoring.totals(["x = 1"], ["x = 2"]) == [1, 2]


def test_the_fingerprint_covers_imported_files_but_not_comments(tmp_path, write):
    def code():
        with Scoring(tmp_path, rewards=["r.py:f"]) as scoring:
            return scoring.user_code.code.fingerprint

    write_version(write)
    first = code()
    write_version(write, eager=20)
    second = code()
    write_version(write, lazy=200)
    assert len({first, second, code()}) == 3
    write_version(write)
    write("r.py", f"# A comment.\n{REWARD.format('(1)')}")
    assert code() == first


SCRIPT = """
import functools, re
from random import choice
import numpy as np, pydantic
WORDS, PATTERN, TABLE = {"one", "two", "three"}, re.compile("a+"), np.arange(3)
@functools.cache
def helper(text, power=2): return len(text) ** power
class Grader(pydantic.BaseModel):
    def grade(self, text): return text in WORDS
def make(scale):
    grader = Grader()
    return lambda texts: [scale * helper(c) + grader.grade(c) + choice(TABLE) + len(PATTERN.findall(c)) for c in texts]
reward = make(5)
unrelated = 7
"""


def fingerprint(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return Function.of(names["reward"]).fingerprint(None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("** power", "* power"),
        ("=2", "=3"),
        ("(5)", "(6)"),
        ("text in", "text not in"),
        ("two", "2"),
        ("a+", "b+"),
        ("(3)", "(4)"),
    ],
)
def test_the_fingerprint_of_a_scripts_reward_covers_all_that_it_uses(old, new):
    assert fingerprint(SCRIPT.replace(old, new)) != fingerprint(SCRIPT)


def test_the_fingerprint_of_a_scripts_reward_is_the_same_in_another_process():
    script = f"\n\n{SCRIPT.replace('= 7', '= 8')}\nfrom headway.config.functions import Function\n"
    script += "helper('used'); print(Function.of(reward).fingerprint(None))"
    other = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"}, capture_output=True, text=True
    )
    assert other.stdout.strip() == fingerprint(SCRIPT), other.stderr


def test_the_fingerprint_in_a_format_1_folder_is_recognised(tmp_path, write):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "old")
    given = tomllib.loads((folder / "run.toml").read_text())
    stored = json.loads((folder / "run" / "run.json").read_text())["code"]
    for unchanged in (True, False):
        with Scoring(folder, rewards=given["rewards"], tools=given["tools"]) as scoring:
            assert scoring.user_code.code.matches(stored) == unchanged
        write("old/tools.py", "def ping(): return 'other'")


@pytest.mark.slow
def test_a_replaced_learner_keeps_the_loss_that_the_run_began_with(project):
    loss = "def loss(logprobs, old_logprobs, advantages): return -({}) * logprobs * advantages"
    (project.folder / "loss.py").write_text(loss.format(1))
    project.run(algorithm={"loss": "loss.py:loss"}, steps=3)
    expected = weights(project.out)
    shutil.rmtree(project.out)
    edit = f"open('loss.py', 'w').write({loss.format(-1)!r}); {KILL}"
    command = project.run(faults=[{"at": "headway.learner.optimizer:Optimizer.step", "do": edit, "call": 2}])
    assert weights(project.out) == expected
    assert "loss.py has changed on disk" in command.output
