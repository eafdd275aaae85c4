"""A run folder of every released format opens, whole, and trains on. Never regenerate a fixture; add one."""

import json
import shutil
from pathlib import Path

import pytest

import headway
from headway.store.folder import FORMAT
from headway.store.journal import Journal
from kit import inline
from kit.runs import weights


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_an_old_run_opens_and_resumes(tmp_path, version):
    """Each fixture is PPO with a tool: two steps, with a checkpoint after each."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"format-{version}", tmp_path / "old")
    run = headway.open_run(folder / "run")
    lines, before = run.metrics(), weights(run.path)
    assert [line["step"] for line in lines] == [0, 1, 2]
    assert any(message["role"] == "tool" for episode in run.episodes(2) for message in episode.messages)
    assert len(run.episodes(0, held_out=True)) == 2
    journalled = {path: path.read_bytes() for path in run.path.glob("episodes/*.parquet")}

    shutil.rmtree(run.path / "checkpoints" / "step-2")  # so that the old journal is replayed too
    with inline.running():
        headway.train(folder / "run.toml", steps=3, quiet=True)
    assert (run.metrics()[:3], run.step, run.status()["incidents"]) == (lines, 3, [])
    assert weights(run.path).keys() == before.keys()
    assert weights(run.path) != before
    assert {path: path.read_bytes() for path in journalled} == journalled
    assert json.loads((run.path / "run.json").read_text())["format"] == FORMAT  # which an earlier release refuses


def test_format_2_has_pictures_thoughts_columns_and_versions():
    path = Path(__file__).parents[1] / "fixtures" / "format-2" / "run"
    episodes = headway.open_run(path).episodes(2)
    assert {tuple(image.size for image in episode.images) for episode in episodes} >= {((8, 8), (4, 4)), ()}
    assert "Hm." in [episode.thought for episode in episodes]
    groups = sorted(Journal(path).groups(2), key=lambda group: group.task.row)
    assert [group.task.columns["level"] for group in groups] == [1, 2]
    assert {completion.versions for group in groups for completion in group.completions} == {((0, 1),)}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(f'{{"format": {FORMAT + 1}}}')
    with pytest.raises(headway.InputError, match="newer headway"):
        headway.open_run(tmp_path)
