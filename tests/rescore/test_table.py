"""`Run.table`."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import headway
from headway.data import episode_table
from headway.store.journal import Journal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_each_episode_is_a_row_with_its_datas_columns(trained):
    run = headway.open_run(trained.out)
    rows = run.table().to_pylist()
    episodes = [(step, episode) for step in range(1, 5) for episode in run.episodes(step)]
    assert len(rows) == 32
    for row, (step, episode) in zip(rows, episodes, strict=True):
        assert (row["step"], row["group"], row["row"]) == (step, episode.group, episode.row)
        assert (row["prompt"], row["text"], row["reward"]) == (episode.prompt, episode.text, episode.reward)
        assert {name: row[f"rewards/{name}"] for name in episode.rewards} == episode.rewards
        assert (row["finish"], row["failure"], row["messages"]) == (episode.finish, None, None)
        assert row["length"] == row["extras/tokens"] == sum(episode.trained)
        n = row["n"]
        assert (row["prompt"], row["data/text"], row["meta"]) == (f"Row {n} says", f"own {n}", {"level": n})
        assert (row["mixed"], row["flag"]) == (json.dumps(n % 2 or "even"), json.dumps(n % 2 or n == 0))


def test_steps_and_evaluations_can_be_chosen(trained):
    run = headway.open_run(trained.out)
    assert set(run.table(3)["step"].to_pylist()) == {3}
    assert set(run.table(range(2, 10**12))["step"].to_pylist()) == {2, 3, 4}
    means = run.table(held_out=True).group_by("step").aggregate([("reward", "mean")]).to_pylist()
    logged = {line["step"]: line["eval_reward"] for line in run.metrics() if "eval_reward" in line}
    assert {line["step"]: line["reward_mean"] for line in means} == pytest.approx(logged)
    with pytest.raises(headway.InputError, match="It has steps 1 to 4"):
        run.table(9)
    with pytest.raises(headway.InputError, match="steps should be"):
        run.table("3")
    with pytest.warns(UserWarning, match="data has no effect"):
        run.table(data="other.jsonl")


def test_a_run_with_no_step_yet_has_an_empty_table(tmp_path):
    (tmp_path / "lock").touch()
    table = headway.open_run(tmp_path).table()
    assert (len(table), table.schema.field("reward").type) == (0, pa.float64())


def test_what_the_journal_has_lost_is_said(copied):
    journal = Journal(copied)
    whole = sum(path.stat().st_size for path in copied.glob("episodes/*-00000[1-9].parquet"))
    journal.trim(whole - 1, needed_after=1)
    journal.path(2).unlink()
    journal.path(3).write_bytes(b"rubbish")
    with pytest.warns(UserWarning, match="The journal") as warned:
        table = headway.open_run(copied).table()
    thinned, missing, damaged = (str(warning.message) for warning in warned)
    assert "only one group left of step 1" in thinned
    assert "no longer has step 2" in missing
    assert "step 3, since the file is damaged" in damaged
    assert [(row["step"], row["thinned"]) for row in table.to_pylist()] == [(1, True)] * 4 + [(4, False)] * 8


def test_a_fork_does_not_lack_its_parents_steps(copied):
    Journal(copied).path(1).unlink()
    (copied / "fork.json").write_text('{"run": "/parent", "step": 1}')
    assert len(headway.open_run(copied).table()) == 24


def test_pictures_are_paths_and_turns_are_json(tmp_path):
    run = headway.open_run(Path(__file__).parents[1] / "fixtures" / "format-2" / "run")
    table = run.table(2)
    pq.write_table(table, tmp_path / "episodes.parquet")
    for row, episode in zip(table.to_pylist(), run.episodes(2), strict=True):
        assert [Image.open(path).size for path in row["pictures"]] == [image.size for image in episode.images]
        assert [message["role"] for message in json.loads(row["messages"])] == [m["role"] for m in episode.messages]
        assert row["reasoning_content"] == episode.thought
        assert row["image"] == (row["pictures"][0] if row["level"] == 1 else None)


@pytest.mark.parametrize(
    "values", [[1, True], [1.5, True], [["a"], "bc"], [{"a": 1}, {"a": "x"}], [2**70, 1], ["\ud800", "é"]]
)
def test_values_with_no_common_type_come_back_from_json(values):
    restored = list(map(json.loads, episode_table._inferred(values).to_pylist()))
    assert repr(restored) == repr(values)


def test_the_first_releases_folder_takes_its_columns_from_its_data(format_1):
    run = headway.open_run(format_1 / "run")
    assert sorted(run.table(1)["prompt"].to_pylist()) == ["One", "One", "Two", "Two"]
    assert len(run.table(held_out=True)) == 4

    moved = (format_1 / "data.jsonl").rename(format_1 / "moved.jsonl")
    with pytest.warns(UserWarning, match=r"lacks the data's own columns at steps 1 to 2.*data\.jsonl.*data="):
        assert len(run.table()) == 8
    assert len(run.table(data=moved)) == len(run.table(data=[{"prompt": "One"}, {"prompt": "Two"}])) == 8
    with pytest.raises(headway.InputError, match="its rows are not the same"):
        run.table(data=[{"prompt": "One", "answer": 1}, {"prompt": "Two", "answer": 2}])


def test_format_1_steps_get_the_columns_and_scores_that_format_2_has(trained, copied, rescore):
    """The released folder has no column but `prompt`, so this one is cut down to what that release wrote."""
    for path in copied.glob("episodes/*.parquet"):
        table = pq.read_table(path)
        pq.write_table(table.drop_columns(["place", "columns", "inexact_columns", "prompt_pictures", "pictures"]), path)
    record = json.loads((copied / "run.json").read_text())
    del record["data"]
    (copied / "run.json").write_text(json.dumps(record | {"format": 1}))
    for held_out in (False, True):
        assert headway.open_run(copied).table(held_out=held_out) == headway.open_run(trained.out).table(
            held_out=held_out
        )
    assert rescore(copied)["changed"] == rescore(copied, "--held-out")["changed"] == 0


def test_the_manual_describes_every_column():
    page = (Path(__file__).parents[2] / "docs" / "rescore.md").read_text()
    assert set(episode_table._TYPES) - set(re.findall(r"`([^`\n]+)`", page)) == set()
