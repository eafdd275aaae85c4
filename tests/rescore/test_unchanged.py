"""The rewards get just what they got in training, so the same rewards give the same scores."""

import datetime
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

import headway
from kit import inline, models, thinkers
from kit.runs import sample_of
from kit.thinkers import THOUGHT

DIALECTS = """
def verl(data_source, solution_str, ground_truth, extra_info):
    return hashed(data_source, solution_str, ground_truth, extra_info)

def trlx(samples, prompts, outputs):
    return [hashed(own) for own in zip(samples, prompts, outputs)]
"""
SWIFT = """
import zlib
from swift.plugin import ORM, orms

class Mine(ORM):
    def __call__(self, completions, messages, prompt_id, finish_reason, response_token_ids, n, **_):
        each = zip(completions, messages, prompt_id, finish_reason, response_token_ids, n)
        return [zlib.crc32(repr(own).encode()) / 2**32 for own in each]

orms["mine"] = Mine
"""
ENVIRONMENT = """
class Room:
    def reset(self, n, **_):
        self.n = n

    def get_reward(self):
        return self.n / 7

    def ping(self):
        "Answer."
        if self.n == 0:
            import os
            os._exit(1)
        return "pong"

def looks(completions, environments):
    return [room.n / 3 for room in environments]

def reads(completions):
    return [len(str(messages)) / 100 for messages in completions]
"""
SCRIPTS = {
    "gemma4_v10": ["<|channel>", f"thought\n{THOUGHT}\n", "<channel|>", ["xxx", "yyy"], "<turn|>"],
    "qwen3_5_think": [f"{THOUGHT}\n", "</think>", ["xxx", "yyy"], "<|im_end|>"],
}
PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_nothing_changes_and_nothing_is_written(trained, rescore):
    before = snapshot(trained.out)
    result = rescore(trained.out)
    assert (result["episodes"], result["changed"], result["reranked_groups"], result["said"]) == (32, 0, 0, "")
    assert result["first_changed_step"] is result["fork_command"] is None
    assert [line["new_reward"] for line in result["steps"]] == pytest.approx([m["reward"] for m in trained.metrics[1:]])
    assert any(line["rewards/overlong"] for line in trained.metrics[1:])

    held_out = rescore(trained.out, "--held-out")
    assert (held_out["episodes"], held_out["changed"]) == (6, 0)
    one_group = rescore(trained.out, "--steps", "2:3", "--group", 1)  # `in_step` must still see both
    assert (one_group["episodes"], one_group["changed"]) == (8, 0)
    assert snapshot(trained.out) == before


@pytest.mark.parametrize(("chat", "decoding"), sample_of([(True, False), (True, True), (False, True)], (True, False)))
def test_dialects_and_raw_text(everything, rescore, chat, decoding):
    """The dialects that decode import transformers in their workers, which is slow."""
    project = everything
    with (project.folder / "rewards.py").open("a") as file:
        file.write(DIALECTS)
    (project.folder / "plugin.py").write_text(SWIFT)
    rows = [{"prompt": f"Row {n}", "n": n, "reward_model": {"ground_truth": n}, "data_source": "s"} for n in range(9)]
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    project.write_rows("data.jsonl", chats if chat else rows)
    rewards = [
        {"use": "rewards.py:verl", "dialect": "verl"},
        {"use": "plugin.py:mine", "dialect": "swift"},
        {"use": "rewards.py:low", "raw": True},
    ]
    if decoding:
        rewards += [{"use": "rewards.py:verl", "dialect": "tinyzero"}, {"use": "rewards.py:trlx", "dialect": "trlx"}]
    project.here(rewards=rewards, steps=2, system_prompt="Be brief.", user_code={"workers": 1})
    result = rescore(project.out)
    assert (result["episodes"], result["changed"], result["failed"]) == (16, 0, 0)


@pytest.mark.slow
def test_dynamic_sampling_and_a_limit_that_changed_on_resuming(project, rescore):
    project.reward(
        "def low(completion_ids, n):\n"
        "    return [len(n) + (row % 2) * sum(ids) / 1000 for ids, row in zip(completion_ids, n)]"
    )
    project.here(rewards=[{"use": "rewards.py:low", "batch": "step"}], algorithm="dapo", steps=2, prompts_per_step=3)
    project.here(steps=3, sampling={"max_new_tokens": 5})
    table = headway.open_run(project.out).table()
    assert set(table["used"].to_pylist()) == {True, False}
    result = rescore(project.out)
    assert (result["episodes"], result["changed"]) == (len(table), 0)


@pytest.mark.parametrize(
    ("name", "turns"), sample_of([(name, turns) for name in SCRIPTS for turns in (False, True)], ("gemma4_v10", True))
)
def test_thinking_models(everything, rescore, name, turns):
    project = everything
    project.write_rows("data.jsonl", [{"prompt": f"Row {n}", "answer": "xxx"} for n in range(2)])
    (project.folder / "tools.py").write_text("def ping():\n    return 'pong'")
    rewards = [
        "rewards.py:low",
        {"use": "rewards.py:low", "raw": True},
        {"use": "format", "args": {"pattern": "<think>.*</think>xxx"}},
        {"use": "exact", "args": {"answer_only": True}},
    ]
    model = thinkers.write(project.folder / "thinker", name, *SCRIPTS[name])
    tools = ["tools.py:ping"] if turns else None
    project.here(
        model=model, steps=1, chat=True, chat_template_args={"enable_thinking": True}, rewards=rewards, tools=tools
    )
    assert 0 < project.metrics[-1]["rewards/format"] < 1
    result = rescore(project.out)
    assert (result["episodes"], result["changed"], result["failed"]) == (8, 0, 0)


@pytest.mark.slow
def test_what_cannot_be_run_again_is_kept_and_said(calling, judge, rescore):
    project = calling(PING)
    (project.folder / "room.py").write_text(ENVIRONMENT)
    project.write_rows("data.jsonl", [{"prompt": f"Row {n}", "n": n} for n in range(3)])
    settings = {"rewards": ["room.py:looks", "room.py:reads"], "judge": judge.settings | {"weight": 0.5}}
    project.here(environment="room.py:Room", steps=1, prompts_per_step=3, episodes={"concurrency": 1}, **settings)
    assert project.metrics[-1]["failed_episodes"]
    asked = len(judge.requests)

    result = rescore(project.out)
    assert (result["changed"], result["kept"]) == (0, ["environment", "judge", "looks"])
    assert (result["failed"], result["first_failure"]) == (project.metrics[-1]["failed_episodes"], None)
    assert "looks takes the environment objects" in result["said"]
    assert "judge is not asked again" in result["said"]
    assert len(judge.requests) == asked

    again = rescore(project.out, "--judge.model", "wise")
    assert (again["changed"], again["kept"], len(judge.requests)) == (0, ["environment", "looks"], 2 * asked)
    assert rescore(project.out, "--judge.weight", 2)["changed"]
    new = ["--rewards", '{use = "room.py:looks", name = "new"}']
    assert "takes the environment objects" in project.here("rescore", "run", *new, code=2)


@pytest.mark.slow
def test_a_reward_model_and_a_judge_of_held_out_replies(project, judge, rescore):
    head = transformers.AutoModelForSequenceClassification
    rater = models.write(project.folder / "rater", head=head, num_labels=1)
    project.here(rewards=[{"model": rater}], judge=judge.settings, steps=1, eval={"share": 0.2})
    assert rescore(project.out)["changed"] == 0
    assert "No reward changed" in project.run("rescore", "run", "--debug").output
    result = rescore(project.out, "--held-out", "--judge.model", "wise")
    assert (result["episodes"], result["changed"], result["kept"]) == (4, 0, [])


def test_pictures_reach_the_reward_with_no_model_at_hand(tmp_path, rescore):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-2" / "run", tmp_path / "run")
    (tmp_path / "r.py").write_text("def wide(image, completions): return [x.width if x else 0 for x in image]")
    words = ["--rewards", f"{tmp_path}/r.py:wide"]
    assert rescore(run, *words)["new_reward"] == 4
    shutil.rmtree(run / "episodes" / "pictures")
    result = rescore(run, *words)
    assert result["episodes"] < 8
    assert "has lost pictures of steps 1 to 2" in result["said"]


@pytest.mark.slow
def test_a_column_that_the_journal_cannot_hold_comes_from_the_data(project, rescore):

    rows = [{"prompt": f"Row {n}", "day": datetime.date(2020, 1, n + 1)} for n in range(4)]
    pq.write_table(pa.Table.from_pylist(rows), project.folder / "days.parquet")
    project.reward(
        "def low(day, completion_ids): return [x.day + ids[0] for x, ids in zip(day, completion_ids)]\n"
        "def loose(completions, **columns): return [len(columns) for _ in completions]"
    )
    project.here(data="days.parquet", steps=1)
    assert rescore(project.out)["changed"] == 0
    (project.folder / "days.parquet").rename(project.folder / "moved.parquet")
    assert "could not keep these columns as they were: day" in project.here("rescore", "run", code=2)
    assert "the rewards do not get them" in project.here("rescore", "run", "--rewards", "rewards.py:loose")
    assert "No reward changed" in project.here("rescore", "run", "--data", "moved.parquet")


def test_the_first_releases_folder(format_1, rescore):
    run = format_1 / "run"
    (format_1 / "r.py").write_text("def any_column(completions, **_): return [1.0] * len(completions)")
    other = ["--rewards", f"{format_1}/r.py:any_column"]
    assert rescore(run, *other)["changed"] == 8

    moved = (format_1 / "data.jsonl").rename(format_1 / "moved.jsonl")
    assert (rescore(run)["episodes"], rescore(run, "--held-out")["changed"]) == (8, 0)  # `length` reads no column
    code, output = inline.command("rescore", run, *other)
    assert code == 2
    assert all(words in output for words in ("0.1.0 did not journal", "data.jsonl", "--data"))
    assert rescore(run, *other, "--data", moved)["changed"] == 8
    moved.write_text('{"prompt": "Two"}\n{"prompt": "One"}\n')
    code, output = inline.command("rescore", run, *other, "--data", moved)
    assert (code, "its rows are not the same" in output) == (2, True)
