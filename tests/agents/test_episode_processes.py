"""How episodes share the user-code processes, and what reaches the model from them."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from headway.events import Patience
from headway.runtime.process.supervised import Launch
from headway.runtime.waiting import OverdueError
from headway.workers.calls import Setup
from headway.workers.pool import Pool
from kit import models
from kit.models import call
from kit.runs import await_listener, free_port, sample_of
from kit.scoring import Notes, Scoring, results_of

GAME = """
import fcntl, os, time
{}
class Game:
    def reset(self): self.pid = os.getpid()
    def get_reward(self): return self.pid
def search() -> int:
    if os.path.exists("crash"):
        os.remove("crash")
        os._exit(1)
    return os.getpid()
"""
LOCKS = {"refuses": "fcntl.LOCK_EX | fcntl.LOCK_NB", "blocks": "fcntl.LOCK_EX"}


def game(folder, model, concurrency=2):
    tools = [{"use": "game.py:search", "retry": True}]
    settings = {"environment": "game.py:Game", "tools": tools, "episodes": {"concurrency": concurrency}}
    return Scoring(folder, model=model, **settings)


@pytest.mark.parametrize("lock", sample_of(LOCKS, "refuses"))
def test_episodes_finish_when_only_one_process_can_import_their_file(tmp_path, write, tiny, lock):
    write("game.py", GAME.format(f"fcntl.flock(LOCK := open('lock', 'w'), {LOCKS[lock]})"))
    with game(tmp_path, tiny()) as run:
        rollouts = run.play(call("search"), 4, seconds=60)
    assert results_of(rollouts) == [str(int(rollout.own_reward)) for rollout in rollouts]
    assert "closed its channel" not in run.notes.text


def test_an_environment_outlives_a_lost_call_that_may_be_retried(tmp_path, write, tiny):
    write("game.py", GAME.format(""))
    write("crash")
    with game(tmp_path, tiny(), concurrency=1) as run:
        (rollout,) = run.play(call("search"), 1)
    assert rollout.failure is None
    assert results_of([rollout]) != [str(int(rollout.own_reward))]
    assert not (tmp_path / "crash").exists()


def test_an_import_that_the_end_of_the_run_cuts_short_is_no_fault(tmp_path, write, tiny):
    write("game.py", GAME.format("if os.path.exists('first'): time.sleep(999)\nopen('first', 'w')"))
    with Scoring(tmp_path, model=tiny(), environment="game.py:Game", episodes={"concurrency": 2}) as run:
        run.play("Hello", 64)
    assert "Carrying on" not in run.notes.text


def test_a_wait_for_a_process_is_not_renewed_by_one_that_only_idles():
    async def hold_and_queue():
        patience = Patience(stall=3, startup=5, restarts=0)
        launch = Launch(role="user-code", module="headway.workers.worker", patience=patience, folder=None)
        pool = Pool(launch, Setup({}, []), 1, Notes())
        try:
            async with pool.lease("one"), pool.lease("another"):
                pass
        finally:
            await pool.close()

    with pytest.raises(OverdueError, match="a free process for another"):
        asyncio.run(asyncio.wait_for(hold_and_queue(), 40))


def test_tool_results_and_errors_reach_the_model_unaltered(tmp_path, write, tiny, monkeypatch):
    monkeypatch.setenv("DOOR_PASSWORD", "open-sesame")
    text = "signature = inspect.signature(f)\n    password = 'open-sesame'\n" + "x" * 500
    write("t.py", f"def read(): return {text!r}\ndef fail(): raise ValueError(read())\ndef halt(): breakpoint()")
    with Scoring(
        tmp_path,
        model=tiny(),
        rewards=["length"],
        tools=["t.py:read", "t.py:fail", "t.py:halt"],
        episodes={"max_tokens": 2048},
    ) as run:
        assert results_of(run.play(call("read"), 1)) == [text]
        assert json.loads(*results_of(run.play(call("fail"), 1))) == {"error": f"ValueError: {text}"}
        (halted,) = run.play(call("halt"), 1)
    assert "no terminal" in halted.failure.advice


AGENT = """
import httpx
def run(base_url, api_key):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    answer = httpx.post(f"{base_url}/chat/completions", json=body, headers={"Authorization": f"Bearer {api_key}"})
    return answer.status_code
"""
PROXIES = {"http_proxy": "http", "all_proxy": "socks5"}


@pytest.fixture
def proxy(monkeypatch, server):
    """proxy(variable) names a server of the test's own as the proxy. It is none, so what goes there fails."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return lambda variable: monkeypatch.setenv(variable, f"{PROXIES[variable]}://127.0.0.1:{server.port}")


@pytest.mark.parametrize("variable", PROXIES)
def test_a_proxy_does_not_capture_a_judge_on_this_machine(tmp_path, judge, proxy, variable):
    proxy(variable)
    with Scoring(tmp_path, judge=judge.settings) as run:
        assert run.totals(["xx", "xy"]) == [1, 0.5]


@pytest.mark.parametrize("variable", sample_of(PROXIES, "http_proxy"))
def test_a_proxy_does_not_capture_an_agents_endpoint(tmp_path, write, tiny, proxy, variable):
    proxy(variable)
    write("agent.py", AGENT)
    with Scoring(tmp_path, model=tiny(), agent="agent.py:run", episodes={"host": "localhost"}) as run:
        assert run.play("Hello", 1)[0].own_reward == 200


@pytest.mark.slow
@pytest.mark.parametrize("variable", PROXIES)
def test_a_proxy_does_not_capture_an_mcp_server_on_this_machine(tmp_path, tiny, proxy, monkeypatch, variable):
    monkeypatch.setenv("PASS_PHRASE", "open-sesame")
    port = free_port()
    with subprocess.Popen(
        [sys.executable, Path(models.__file__).with_name("mcp_server.py"), str(port)], cwd=tmp_path
    ) as process:
        try:
            await_listener(port)
            proxy(variable)
            mcp = {"url": f"http://127.0.0.1:{port}/mcp", "key_env": "PASS_PHRASE"}
            with Scoring(tmp_path, model=tiny(), rewards=["length"], mcp=[mcp]) as run:
                assert results_of(run.play(call("add", a=1, b=2), 1)) == ["3"]
        finally:
            process.kill()
