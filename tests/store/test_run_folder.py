"""Nothing is lost: not the user's files in a run folder, not the only result, and not a folder that is moved."""

import errno
import fcntl
import json
import shutil

import pytest

import headway
from headway.store import files, lock
from kit.runs import adapter, history, weights


def test_extending_a_run_keeps_the_users_files(finished):
    theirs = ["final/notes.md", "final/gguf/model.gguf", "checkpoints/step-2/notes.md", ".download.partial"]
    for name in theirs:
        (finished.out / name).parent.mkdir(exist_ok=True)
        (finished.out / name).write_text(name)
    (finished.out / "final" / "chat_template.jinja").write_text("my own")
    output = finished.here(steps=8)
    kept = {path.read_text(): str(path.relative_to(finished.out)) for path in finished.out.rglob("*") if is_short(path)}
    assert [kept.get(text) for text in (*theirs, "my own")] == [
        "final/notes.md",
        "final/gguf/model.gguf",
        "checkpoints/kept-from-step-2/notes.md",
        ".download.partial",
        "final/chat_template.jinja.step-6",
    ]
    assert "Your files in it date from before: chat_template.jinja.step-6, gguf, notes.md." in output
    assert "warning" not in finished.here(
        steps=9, out=str(shutil.copytree(finished.out, finished.folder / "b", ignore=ours))
    )


def is_short(path):
    return path.is_file() and path.stat().st_size < 40


def ours(folder, names):
    return [name for name in names if name in ("notes.md", "gguf", "chat_template.jinja.step-6")]


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_at_any_point_of_replacing_final_loses_nothing(tmp_path, monkeypatch, renames):
    from headway.store.final import Final

    def commit(step):
        (scratch := files.scratch_name(final.path)).mkdir()
        (scratch / "model.safetensors").write_text(str(step))
        final.commit(scratch, step)

    def rename_until_killed(*paths):
        if not next(allowed, False):
            raise KeyboardInterrupt
        rename(*paths)

    final, rename, allowed = Final(tmp_path), files.os.rename, iter([True] * renames)
    commit(1)
    for name in "ab":
        (final.path / name).write_text(name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files.os, "rename", rename_until_killed)
        commit(2)
    assert final.step() != 2  # so the next start finishes it
    files.remove_scratch(tmp_path)
    commit(2)
    found = {path.name: path.read_text() for path in tmp_path.glob("*/*") if path.name != "headway.json"}
    assert (final.step(), found) == (2, {"a": "a", "b": "b", "model.safetensors": "2"})


def test_with_no_checkpoint_left_the_only_result_is_kept(finished, unbroken):
    shutil.rmtree(finished.out / "checkpoints")
    output = finished.here(steps=7)
    assert "No checkpoint is left, so the journal is replayed from step 1" in output
    assert adapter(finished.out / "final-step-6") == adapter(unbroken.out / "final")
    assert history(finished.out)[:6] == history(unbroken.out)


@pytest.mark.parametrize("metrics", ["kept", "deleted"])
def test_with_no_journal_either_the_run_is_not_started_over(finished, unbroken, metrics):
    for name in ("checkpoints", "episodes"):
        shutil.rmtree(finished.out / name)
    if metrics == "deleted":
        (finished.out / "metrics.jsonl").unlink()
    assert f'model = "{finished.out / "final"}"' in finished.here(steps=7, code=2)
    assert "holds the model of step 6" in finished.here("export", "run", "a", code=2)
    assert adapter(finished.out / "final") == adapter(unbroken.out / "final")


def test_a_folder_that_is_moved_in_mid_run_stays_whole(project, unbroken):
    project.reward(
        "def low(completion_ids, trainer_state):\n"
        "    if trainer_state.global_step == 3 and not os.path.exists('moved'):\n"
        "        os.rename('run', 'moved')\n"
        "    return plain(completion_ids)"
    )
    moved = project.folder / "moved"
    assert f"was moved to {moved}" in project.run(code=3).output
    assert not project.out.exists()
    assert headway.open_run(moved).status()["state"] == "failed"
    project.here(out="moved")
    assert weights(moved) == weights(unbroken.out)


def test_a_file_system_without_flock_still_has_one_run_at_a_time(project, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    project.out.mkdir()
    other = lock.Lock(project.out)
    assert other.try_take()
    other.sign("another run")
    assert lock.is_held(project.out)
    assert "is in use by pid" in project.here(code=2)
    other.close()
    assert "has no locks (flock)" in project.here(steps=1)
    assert not lock.is_held(project.out)

    (project.out / "lock").write_text(json.dumps({"pid": 1, "host": "another machine", "lineage": "x"}))
    assert "on another machine" in project.here(steps=2, code=2)
    files.os.utime(project.out / "status.json", (0, 0))  # it has not been heard of since
    project.here()


def test_the_report_replaces_only_a_report(finished):
    page = finished.out / "report.html"
    for _ in range(2):
        finished.here("report", "run")
    page.write_text("mine")
    assert "left alone" in finished.here("report", "run", code=2)
    assert page.read_text() == "mine"
