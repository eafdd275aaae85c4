"""Bad input gets one message that names the cause and the fix."""

import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import headway
from headway.cli import flags
from headway.config import settings
from headway.controller.resuming import settings_of
from headway.data import files
from headway.data.rows import Rows

REQUIRED = {"model": "m", "data": "d.jsonl", "rewards": ["exact"]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_sise": 4}, 'Did you mean "group_size"?'),
        ({"optimizer": {"lrr": 1}}, 'Did you mean "optimizer.lr"?'),
        ({"num_generations": 4}, 'Did you mean "group_size"?'),
        ({"temperature": 1}, 'Did you mean "sampling.temperature"?'),
        ({"steps": 0}, "steps: should be greater than or equal to 1, not 0"),
        ({"steps": True}, "should be a number"),
        ({"optimizer": {"lr": float("nan")}}, "optimizer.lr: should be a finite number"),
        ({"algorithm": "grop"}, 'Did you mean "grpo"?'),
        ({"algorithm": "gpro"}, 'Did you mean "grpo"?'),
        ({"lr": 1}, 'Did you mean "optimizer.lr"?'),
        ({"warmup_steps": 1}, 'Did you mean "optimizer.warmup_steps"?'),
        ({"optimizer": {"beta": 1}}, 'Did you mean "optimizer.betas"?'),
        ({"sampling": {"max_tokens": 1}}, 'Did you mean "sampling.max_new_tokens"?'),
        ({"data_encoding": "polish"}, 'there is no encoding "polish"'),
        ({"rewards": ["maths"]}, 'Did you mean "math"?'),
        ({"rewards": ["r.py"]}, "needs the function's name"),
        ({"data": {"train": []}}, "not a mapping"),
        ({"steps": 1, "epochs": 1}, "Remove one"),
        ({"group_size": 1}, 'use algorithm "ppo"'),
        ({"critic": {"lr": 1e-3}}, "has no critic"),
        ({"rewards": []}, "no source of reward"),
        ({"agent": "a.py:run", "tools": ["t.py:f"]}, "an agent runs its own tools"),
        ({"mcp": [{"url": "localhost:9000"}]}, "should be a URL"),
        ({"judge": {"url": "http://x", "model": "m", "key_env": "sk-abc"}}, "not its value"),
        ({"max_lag": 1, "algorithm": {"importance_cap": 0}}, "which importance_cap corrects for"),
        ({"algorithm": {"importance_band": [2, 5]}}, "importance_band"),
        ({"curriculum": "adaptive", "algorithm": "ppo"}, "ppo learns from them too"),
        ({"curriculum": {"name": "adaptive", "screen": 1}}, "takes 2 or more"),
        ({"sampler": {"replicas": 2}}, 'Set name = "vllm"'),
        ({"cluster": {"learners": 2}, "device": "cuda:1"}, "each take a device of their own"),
        ({"kl": {"target": 6}}, "coef cannot be 0"),
        ({"quantize": "4bit", "lora": {"rank": 0}}, "Set lora.rank above 0"),
        ({"algorithm": {"name": "ppo", "scale": "group"}}, "use whiten instead"),
        ({"algorithm": {"minibatches": 65}}, "only 64 episodes"),
        ({"algorithm": {"name": "dapo", "overlong_buffer": 999}}, "longer than sampling.max_new_tokens"),
    ],
)
def test_settings_are_refused_with_the_way_out(changes, message):
    with pytest.raises(headway.InputError, match=re.escape(message)):
        settings.load(None, REQUIRED | changes)


def test_all_linear_is_the_default_lora_target():
    assert settings.load(None, REQUIRED | {"lora": {"targets": "all-linear"}}) == settings.load(None, REQUIRED)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "use", "data"]), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("name", [name for name, _ in settings.fields() if name.count(".") == 0])
@given(value=VALUES)
def test_any_value_is_accepted_or_explained(name, value):
    try:
        assert settings.load(None, REQUIRED | {name: value}).prompts_per_step >= 1
    except headway.InputError as error:
        assert name in str(error) or "Remove" in str(error) or "no source of reward" in str(error)


def test_file_flags_and_keywords_mean_the_same(tmp_path):
    (tmp_path / "job.toml").write_text(
        'model = "m"\ndata = "d.jsonl"\nrewards = ["r.py:f"]\nalgorithm = "ppo"\nepochs = 2'
    )
    words = ["--steps", "50", "--optimizer.lr=1e-4", "--algorithm.lam", "1", "--sampling.stop", "007", "x", "--chat"]
    by_flags = settings.load(tmp_path / "job.toml", flags.parse(words))
    tables = {"optimizer": headway.Optimizer(lr=1e-4), "algorithm": {"lam": 1}, "sampling": {"stop": ["007", "x"]}}
    assert by_flags == settings.load(tmp_path / "job.toml", {"steps": 50, "chat": True} | tables)
    assert (by_flags.data, by_flags.rewards[0].use.file) == (str(tmp_path / "d.jsonl"), tmp_path / "r.py")
    assert (by_flags.out.name, by_flags.algorithm.advantage, by_flags.epochs) == ("job", "gae", None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"prompt": "a"}\n\n{"prompt": }\n', "line 3, is not valid JSON"),
        (b'{"question": "a", "answer": 1}', 'no column "prompt". Its columns are: question, answer'),
        (b'{"prompt": "a"}\n{"prompt": ""}', 'line 2: "prompt" is empty'),
        (b'{"prompt": [{"content": "a"}]}', "has no role in message 1"),
        (b'{"prompt": [{"role": "User", "content": "a"}]}', "has the role 'User' in message 1"),
        (b'{"prompt": 7}', '"prompt" is 7'),
        (b"[1]", "is not an object"),
        (b"PK\x03\x04\x14\0\0\0", "is not text"),
        (b'{"prompt": "\\ud800"}', "half of a surrogate pair"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * 300_000, "line 1, is over"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_rows_are_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(files, "LONGEST_ROW", 200_000)
    (tmp_path / "d.jsonl").write_bytes(content)
    with pytest.raises(headway.InputError, match=re.escape(message)):
        Rows(str(tmp_path / "d.jsonl"), "prompt")


def test_a_judge_is_stored_without_secrets_and_its_model_is_no_path(tmp_path, monkeypatch):
    (tmp_path / "wise").mkdir()
    monkeypatch.chdir(tmp_path)
    judge = {"url": "https://me:private-1@x.org/v1?key=private-2", "model": "wise", "args": {"api_key": "private-3"}}
    server = {"url": "http://x.org", "headers_env": {"Authorization": "MY_VARIABLE"}}
    stored = settings_of(settings.load(None, REQUIRED | {"judge": judge, "mcp": [server]}))
    assert "private" not in str(stored)
    assert (stored["judge"]["model"], stored["mcp"][0]["headers_env"]) == ("wise", server["headers_env"])


def test_data_is_known_by_its_content(tmp_path):
    (tmp_path / "d.jsonl").write_bytes(b'\xef\xbb\xbf{"a": "007", "prompt": "x"}\r\n\r\n{"prompt":"y\xe2\x80\xa8"}')
    rows = Rows(str(tmp_path / "d.jsonl"), "prompt")
    assert [rows[0], rows[1]] == [{"a": "007", "prompt": "x"}, {"a": None, "prompt": "y\u2028"}]
    assert rows.digest == Rows([{"prompt": "x", "a": "007"}, "y\u2028"], "prompt").digest
    assert rows.digest != Rows([{"prompt": "x", "a": "7"}, "y\u2028"], "prompt").digest


def test_a_pipe_is_refused_rather_than_read_for_ever(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(headway.InputError, match="is not a file"):
        Rows(str(tmp_path / "pipe"), "prompt")
    with pytest.raises(headway.InputError, match="no settings file"):
        settings.load(tmp_path / "pipe", {})


NEVER_LOAD = [{"at": "headway.learner.worker:LearnerWorker._load", "do": "os._exit(9)", "never": True}]


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("", {"stepz": 3}, 'Did you mean "steps"?'),
        ("", {"data": "dta.jsonl"}, 'does not exist. Did you mean "data.jsonl"?'),
        ("", {"model": "nobody/nothing"}, '"nobody/nothing" is not a folder'),
        ("", {"rewards": ["rewards.py:plane"]}, 'Did you mean "plain"?'),
        ("", {"rewards": ["exact"]}, 'needs a column "answer"'),
        ("import absent", {}, "No module named 'absent'"),
        ("def low(completions, gold): ...", {}, 'needs an argument "gold"'),
        ("def low(completions): ...", {"max_prompt_tokens": 2}, "over the limit of 2 tokens"),
        ("def low(completions): ...", {"sampling": {"max_new_tokens": 5000}}, "reads at most 2048 tokens"),
        ("", {"out": "."}, "holds files that are not a headway run"),
    ],
)
def test_the_command_exits_2_before_the_model_loads(project, source, changes, message):
    project.reward(source)
    output = project.run(code=2, faults=NEVER_LOAD, env={"HF_HUB_OFFLINE": "1"}, **changes).output
    assert message in output
    assert len(output.splitlines()) == 1
    assert not project.out.exists()


def test_a_reward_of_the_wrong_shape_exits_2_at_its_first_call(project):
    project.reward("def low(completions): return 1.0")
    assert "returned 1.0 for 4 completions. Return a list" in project.here(code=2)
    assert "returned 1.0" in project.here("status", "run")
    project.here(rewards=["length"], group_size=2)  # nothing of the first try binds the folder


def test_under_torchrun_it_says_that_it_needs_no_launcher(project):
    assert "neither torchrun" in project.run(code=2, env={"TORCHELASTIC_RUN_ID": "none"}).output


def test_no_reward_is_lost_to_a_name_that_is_taken():
    rewards = [{"use": "exact", "name": "length_3"}, "length", "length"]
    config = settings.load(None, {"model": "m", "data": ["x"], "rewards": rewards})
    assert [reward.use.spec for reward in config.rewards] == ["exact", "length", "length"]
    assert len({reward.title for reward in config.rewards}) == 3


@pytest.mark.parametrize("table", ["algorithm", "sampler", "curriculum"])
def test_a_table_given_by_its_name_keeps_that_name_beside_another_key(table):
    expected = {table: {"name": "mine", "key": "1"}}
    assert settings.overlay({table: "mine"}, flags.parse([f"--{table}.key", "1"])) == expected
    assert flags.parse([f"--{table}", "mine", f"--{table}.key", "1"]) == expected
