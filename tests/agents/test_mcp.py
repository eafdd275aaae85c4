"""What a real MCP server's answers become, and sessions for each episode."""

import sys
from pathlib import Path

import psutil
import pytest

import headway
import kit
from headway.config import settings
from headway.controller import resuming
from kit.models import call
from kit.runs import until
from kit.scoring import Scoring, results_of

SCRIPT = str(Path(kit.__file__).with_name("mcp_server.py"))


@pytest.fixture
def serving(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("MORE_TOOLS", "1")
    server = {"command": [sys.executable, SCRIPT], "pass_env": ["MORE_TOOLS"]}
    return lambda **more: Scoring(tmp_path, model=tiny(), rewards=["length"], mcp=[server | more])


def test_resources_and_a_tools_own_error_reach_the_model(serving):
    with serving() as run:
        rollouts = run.converse([call("read"), call("fail"), call("count"), "done"], 2)
    assert results_of(rollouts)[:2] == ["The file's text.", '{"error": "no such repository"}']
    assert sorted(results_of(rollouts)[2::3]) == ["1", "2"]


@pytest.mark.slow
def test_each_episode_can_have_a_session_of_its_own(serving):
    def servers():
        return [
            each
            for each in psutil.Process().children(recursive=True)
            if SCRIPT in (each.as_dict(["cmdline"])["cmdline"] or [])
        ]

    with serving(session="episode") as run:
        assert results_of(run.converse([call("count"), call("count"), "done"], 2)) == ["1", "2", "1", "2"]
        until(lambda: len(servers()) == 1, "the episodes' servers to end", 30)


@pytest.mark.slow
def test_an_sse_url_gets_a_hint(tmp_path, server):
    with pytest.raises(headway.InputError, match="old SSE transport"):
        Scoring(tmp_path, rewards=["length"], mcp=[{"url": f"{server.url}sse"}]).__enter__()


def test_a_run_stored_without_session_has_not_changed():
    config = settings.validate({"model": "m", "data": "d", "rewards": ["length"], "mcp": [{"command": ["x"]}]})
    before, after = resuming.settings_of(config), resuming.settings_of(config)
    del before["mcp"][0]["session"]
    assert resuming.changes(before, after) == resuming.Changes()
