"""A run folder of every released format opens, whole, and trains on. Never regenerate a fixture; add one."""

import shutil
from pathlib import Path

import pytest

import headway
from headway.store.folder import FORMAT
from kit import inline
from kit.runs import weights


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_an_old_run_opens_and_resumes(tmp_path, version):
    """The fixture is PPO with a tool: two steps, with a checkpoint after each."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"format-{version}", tmp_path / "old")
    run = headway.open_run(folder / "run")
    lines, before = run.metrics(), weights(run.path)
    assert [line["step"] for line in lines] == [0, 1, 2]
    assert any(message["role"] == "tool" for episode in run.episodes(2) for message in episode.messages)
    assert len(run.episodes(0, held_out=True)) == 2

    shutil.rmtree(run.path / "checkpoints" / "step-2")  # so that the old journal is replayed too
    with inline.running():
        headway.train(folder / "run.toml", steps=3, quiet=True)
    assert (run.metrics()[:3], run.step, run.status()["incidents"]) == (lines, 3, [])
    assert weights(run.path).keys() == before.keys()
    assert weights(run.path) != before


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(f'{{"format": {FORMAT + 1}}}')
    with pytest.raises(headway.InputError, match="newer headway"):
        headway.open_run(tmp_path)
