import contextlib
import io
import json
import shutil
from pathlib import Path

import pytest

from headway.cli import main as cli
from kit import inline
from kit.runs import Project

# Every argument goes into the score, so one that is rebuilt wrongly changes it.
EVERYTHING = """
import zlib

def hashed(*values):
    return zlib.crc32(repr(values).encode()) / 2**32

def low(prompts, completions, completion_ids, trainer_state, reasoning_content, answer_content, log_extra, **columns):
    del columns["log_metric"]
    log_extra("tokens", map(len, completion_ids))
    each = zip(prompts, completions, completion_ids, reasoning_content, answer_content)
    return [hashed(own, trainer_state, columns) for own in each]

def in_step(completions):
    return [hashed(completions, n) for n in range(len(completions))]

def by_token(completion_ids):
    return [[hashed(token) for token in ids] for ids in completion_ids]
"""


def rescore(run, *words):
    """Return the result of `headway rescore RUN --json`, with what else it printed as `said`."""
    result, said = io.StringIO(), io.StringIO()
    with inline.running(), contextlib.redirect_stdout(result), contextlib.redirect_stderr(said):
        cli.run(["rescore", str(run), "--json", *map(str, words)])
    return json.loads(result.getvalue()) | {"said": said.getvalue()}


@pytest.fixture(name="rescore")
def _rescore():
    return rescore


@pytest.fixture
def everything(project):
    project.reward(EVERYTHING)
    return project


@pytest.fixture(scope="package")
def trained(tmp_path_factory, tiny):
    """Four steps with weights, an overlong penalty and held-out prompts. Do not change it."""
    made = Project(tmp_path_factory.mktemp("trained"), tiny())
    made.reward(EVERYTHING)
    rows = [
        {"prompt": f"Row {n} says", "n": n, "text": f"own {n}", "mixed": n % 2 or "even", "flag": n % 2 or n == 0}
        for n in range(10)
    ]
    made.write_rows("data.jsonl", [row | {"meta": {"level": row["n"]}} for row in rows])
    rewards = [
        {"use": "rewards.py:low", "weight": 0.3, "columns": {"n": "number"}},
        {"use": "rewards.py:in_step", "batch": "step"},
        "rewards.py:by_token",
    ]
    made.here(steps=4, rewards=rewards, algorithm={"overlong_penalty": 0.5}, eval={"share": 0.2, "every": 2})
    return made


@pytest.fixture
def copied(trained, tmp_path):
    """A copy of that run's folder."""
    return shutil.copytree(trained.out, tmp_path / "copy")


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "old")
