"""`export --push`, with the real client and a stand-in for the hub."""

import shlex

import pytest

import headway
from kit import inline
from kit.hub import TOKEN, Hub, Repository
from kit.runs import sample_of, until


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Every test here has the stand-in as its hub, and a token in a file, where only the hub's client finds it."""
    made = Hub()
    (tmp_path / "token").write_text(TOKEN)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", made.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")  # the stand-in speaks only Git LFS
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield made
    made.stop()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def set_deadline(project, old, new):
    settings = project.out / "config.toml"
    assert old in settings.read_text()
    settings.write_text(settings.read_text().replace(old, new))


def test_a_push_is_private_and_exact_and_replaces_earlier_weights(finished, hub):
    earlier = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"old", "LICENSE": b"mine"}
    hub.repositories["ann/sums"] = Repository(private=True, files=dict(earlier))
    output = finished.here("export", "run", "whole", "--merge", "--push", "ann/sums")
    assert f"Pushed to {hub.url}/ann/sums" in output
    assert hub.repositories["ann/sums"].files == contents(finished.folder / "whole") | {"LICENSE": b"mine"}
    assert [len(parts) > 3 for parts in hub.parts.values()] == [True]
    assert b"name = 'ann/sums'" in hub.repositories["ann/sums"].files["README.md"]


def test_a_failed_push_keeps_the_export_and_its_advice_works(finished, hub):
    hub.faults["/commit/"] = 400
    output = finished.here("export", "run", "my model", "--push", "ann/sums", code=2)
    assert "HTTP 400: cannot serve [redacted]" in output
    assert "will load nowhere else" in output
    assert hub.repositories["ann/sums"] == Repository(private=True)
    weights = finished.folder / "my model" / "adapter_model.safetensors"
    written = weights.stat().st_mtime_ns

    hub.faults.clear()
    (finished.folder / "my model" / "README.md").write_text("Edited.")
    finished.here(*shlex.split(output.partition("To push it again: headway")[2]))
    assert hub.repositories["ann/sums"].files == contents(finished.folder / "my model")
    assert weights.stat().st_mtime_ns == written
    assert "is not empty" in finished.here("export", "run", "my model", "--merge", "--push", "ann/sums", code=2)


@pytest.mark.parametrize("name", ["sums", "ann/", "a/b/c", "ann/my model", "ann/a--b", "../x", "ann/x.git", ""])
def test_a_bad_name_is_refused_at_once(unbroken, hub, tmp_path, name):
    with pytest.raises(headway.InputError, match="push"):
        headway.export(unbroken.out, tmp_path / "out", push=name)
    assert hub.requests == []


REFUSALS = {
    "no token": ("", "ann/sums", "There is no token"),
    "wrong token": ("a-stale-token", "ann/sums", "refused the token (HTTP 401: unknown token [redacted])"),
    "another's name": (TOKEN, "bob/sums", "may not write to bob/sums"),
    "read only": (TOKEN, "bob/open", "may not write to bob/open"),
    "public": (TOKEN, "ann/open", "exists and is public. Add --public"),
}


@pytest.mark.parametrize("case", sample_of(list(REFUSALS), "wrong token", "public"))
def test_a_push_that_cannot_work_is_refused_before_any_replay_or_export(finished, hub, tmp_path, case):
    token, name, message = REFUSALS[case]
    (tmp_path / "token").write_text(token)
    hub.repositories = {"ann/open": Repository(private=False), "bob/open": Repository(private=False)}
    output = finished.here("export", "run", "out", "--checkpoint", 5, "--push", name, code=2)
    assert message in output
    assert not (finished.out / "checkpoints" / "step-5").exists()
    assert not (finished.folder / "out").exists()


@pytest.mark.slow
def test_python_pushes_in_public_if_asked(finished, hub):
    with inline.running():
        out = headway.export(finished.out, finished.folder / "out", push="ann/sums", public=True)
    assert hub.repositories == {"ann/sums": Repository(private=False, files=contents(out))}


@pytest.mark.slow
@pytest.mark.parametrize(("place", "kept"), [("/repos/create", False), ("/commit/", True)])
def test_a_hub_that_fails_is_tried_again_and_then_named(finished, hub, place, kept):
    hub.faults[place] = 503
    output = finished.run("export", "run", "out", "--push", "ann/sums", code=3).output
    assert "The hub failed (HTTP 503: cannot serve [redacted]). Gave up after 3 tries." in output
    assert len([path for path in hub.requests if place in path]) >= 3
    assert (finished.folder / "out").exists() == ("To push it again" in output) == kept
    assert TOKEN not in output
    assert not [path for path in finished.folder.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "deadline", "named"),
    [
        ("/repos/create", ("stall = 30", "stall = 4"), "while waiting for the hub to create ann/sums"),
        ("/storage/", ("startup = 900", "startup = 12"), "while uploading to ann/sums"),
    ],
)
def test_a_hub_that_never_answers_meets_a_deadline(finished, hub, place, deadline, named):
    hub.faults[place] = "hang"
    set_deadline(finished, *deadline)
    assert named in finished.here("export", "run", "out", "--push", "ann/sums", code=3)


@pytest.mark.slow
def test_ctrl_c_in_an_upload_keeps_the_export_and_leaves_nothing_running(finished, hub):
    hub.faults["/storage/"] = "hang"
    command = finished.start("export", "run", "out", "--push", "ann/sums")
    until(lambda: any("/storage/" in path for path in hub.requests), "the upload")
    command.process.send_signal(2)
    assert "Stopped by SIGINT. The export is kept. To push it again" in command.finish(130).output
