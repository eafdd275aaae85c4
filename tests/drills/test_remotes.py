"""Tools, agents, MCP servers and judges that fail."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import headway
from kit import models, providers
from kit.runs import KILL, await_listener, free_port, sample_of, until

SERVER = [sys.executable, str(Path(models.__file__).with_name("mcp_server.py"))]
ADD = models.call("add", a=1, b=2)
# The run stays before step 2 until the file `go` exists, so that the fault can be put in place.
GATE = {"at": "headway.store.metrics:MetricsLog.append", "after": True}
GATE["do"] = "from headway.utils.progress import tick\nwhile not os.path.exists('go'): time.sleep(0.05); tick()"
FAULTS = ["silent", "trickling", "rubbish", "dead"]
# A server must also start within `tool`, which takes longer when tests run side by side.
DEADLINES = {"tool": 4 if "--drill-table" in sys.argv else 10, "judge": 2, "episode": 60}


def break_after_step_1(project, fault, **settings):
    command = project.start(faults=[GATE], deadlines=DEADLINES | settings.pop("deadlines", {}), **settings)
    until(lambda: (project.folder / "faults.log").exists() or command.ended_at, "step 1")
    assert not command.ended_at, command.output
    fault()
    (project.folder / "go").touch()
    return command, time.time()


def lost(project):
    return [line["failed_episodes"] for line in project.metrics]


@pytest.mark.parametrize("fault", sample_of(FAULTS, "trickling", "rubbish"))
def test_a_judges_outage_is_waited_out(project, judge, drill, fault):
    strike = judge.stop if fault == "dead" else lambda: setattr(judge, "mode", fault)
    command, struck_at = break_after_step_1(project, strike, judge=judge.settings, steps=3)
    command.expect("Waiting up to")
    judge.mode = ""
    if fault == "dead":
        judge.start()
    command.finish().expect("is back")
    assert lost(project) == [0, 0, 0]
    drill(f"The judge is {fault}, then recovers", command, f"judge at {judge.settings['url']}", struck_at=struck_at)


@pytest.mark.slow
def test_a_long_outage_exits_3_and_the_run_resumes(project, judge, drill):
    command, struck_at = break_after_step_1(project, judge.stop, judge=judge.settings, steps=3, deadlines={"outage": 3})
    drill("The judge stays dead (`outage = 3`)", command.finish(3), "Waiting up to", struck_at=struck_at)
    assert f"judge at {judge.settings['url']} has been down" in command.output
    judge.start()
    project.run()
    assert lost(project) == [0, 0, 0]


@pytest.mark.slow
def test_a_judge_that_works_and_then_limits_the_rate_and_then_has_no_quota(project, judge, drill):
    def refuse(how):
        judge.provider = lambda *_: how["openai"]

    settings = {"judge": judge.settings, "steps": 3}
    command, struck_at = break_after_step_1(project, lambda: refuse(providers.RATE_LIMITED), **settings)
    command.expect("is limiting the rate")
    refuse(providers.OUT_OF_QUOTA)
    assert "You exceeded your current quota" in command.finish(3).output
    drill("The judge limits the rate, then has no quota", command, "is limiting", struck_at=struck_at)
    judge.provider = providers.as_any_other
    project.run()
    assert lost(project) == [0, 0, 0]


def test_a_group_with_no_usable_verdict_is_unscored_and_its_prompt_is_not_blamed(project, judge, drill):
    settings = {"judge": judge.settings | {"concurrency": 1}, "steps": 3, "deadlines": {"judge": 20}}
    command, struck_at = break_after_step_1(project, lambda: judge.script.extend(["15", "prose", "15"]), **settings)
    drill("The judge scores 15 out of 1, three times", command.finish(), "not from 0 to 1", struck_at=struck_at)
    assert [episode.reward for episode in headway.open_run(project.out).episodes(2)[:4]] == [None] * 4
    assert project.incidents == ["judge-unreadable"]


@pytest.fixture
def http_server(project, monkeypatch):
    monkeypatch.setenv("PASS_PHRASE", "open-sesame")
    port, started = free_port(), []

    def start():
        started.append(subprocess.Popen([*SERVER, str(port)], cwd=project.folder, stderr=subprocess.DEVNULL))
        await_listener(port)
        return started[-1], {"url": f"http://127.0.0.1:{port}/mcp", "key_env": "PASS_PHRASE"}

    yield start
    for process in started:
        process.kill()
        process.wait(10)


BREAKDOWNS = [(transport, fault) for transport in ("stdio", "HTTP") for fault in FAULTS]


@pytest.mark.parametrize(("transport", "fault"), sample_of(BREAKDOWNS, ("stdio", "silent")))
def test_an_mcp_server_that_fails_is_named_and_reconnected(calling, http_server, drill, transport, fault):
    project = calling(ADD)
    process, server = http_server() if transport == "HTTP" else (None, {"command": SERVER, "pass_env": ["TEST_MARK"]})
    mode, dies = project.folder / "mcp-mode", process and fault == "dead"
    command, struck_at = break_after_step_1(
        project, process.kill if dies else lambda: mode.write_text(fault), mcp=[server]
    )
    command.expect("The tool add of the MCP server")
    if process or fault == "dead":  # a stdio server that is merely stuck is simply replaced
        command.expect("Waiting up to")
    http_server() if dies else mode.unlink()
    command.finish()
    assert lost(project)[0] == lost(project)[2] == 0 < lost(project)[1]
    assert '"a": 1' in project.incident("tool-add-of-the-MCP-server-*")
    assert "prompt-set-aside" not in project.incidents
    drill(f"An MCP server on {transport} is {fault}, then recovers", command, "The tool add", struck_at=struck_at)


@pytest.mark.parametrize("retry", sample_of([False, True], True))
def test_a_lost_call_is_made_again_only_if_allowed(calling, retry):
    project = calling(ADD)
    (project.folder / "mcp-mode").write_text("stuck once")
    project.run(mcp=[{"command": SERVER, "retry": ["add"] * retry}], deadlines=DEADLINES, steps=1)
    episodes = headway.open_run(project.out).episodes(1)
    assert sum(episode.failure is not None for episode in episodes) == (not retry)
    answered = project.metrics[0]["tool_calls"]
    assert retry is False or len((project.folder / "mcp-calls").read_text()) == answered + 1


ONCE = """
import os, time
def once(fault):
    try: os.mkdir("struck")
    except FileExistsError: return
    print("#tool", time.time(), file=open(os.environ["FAULT_LOG"], "a"), flush=True)
    fault()
"""


@pytest.mark.parametrize(
    ("fault", "statement"), sample_of([SLEEPS := ("sleeps", "time.sleep(999)"), ("exits", "os._exit(1)")], SLEEPS)
)
def test_a_python_tool_that_is_lost_costs_its_episode(calling, drill, fault, statement):
    project = calling(ADD)
    (project.folder / "tools.py").write_text(f"{ONCE}def add(a, b): once(lambda: {statement}); return a + b")
    drill(f"A Python tool {fault}", project.run(tools=["tools.py:add"], deadlines=DEADLINES), "The tool add", within=6)
    assert lost(project) == [1, 0, 0]
    assert fault == "exits" or "in once" in project.incident("tool-add-overdue")


@pytest.mark.slow
def test_a_game_that_hangs_costs_its_episode(project, drill):
    (project.folder / "game.py").write_text(
        f"{ONCE}class Game:\n"
        "    def reset(self): return 'Go.'\n"
        "    def step(self, reply): once(lambda: time.sleep(999)); return '', len(reply), True"
    )
    drill("A game sleeps", project.run(gym="game.py:Game", steps=2, deadlines=DEADLINES), "The gym", within=6)
    assert lost(project) == [1, 0]
    assert "in once" in project.incident("gym-overdue")


def test_an_agent_is_timed_only_outside_the_sampler(project, drill):
    (project.folder / "agent.py").write_text(
        f"{ONCE}import httpx\n"
        "def run(task, base_url, api_key):\n"
        "    once(lambda: time.sleep(999))\n"
        "    body = {'messages': [{'role': 'user', 'content': 'Hi'}]}\n"
        "    headers = {'Authorization': f'Bearer {api_key}'}\n"
        "    return len(httpx.post(f'{base_url}/chat/completions', json=body, headers=headers, timeout=99).text)"
    )
    slow = {"at": "headway.inference.builtin.session:Session.advance", "do": "time.sleep(5)"}
    command = project.run(
        agent="agent.py:run", steps=2, deadlines={"episode": 3}, episodes={"concurrency": 2}, faults=[slow]
    )
    assert lost(project) == [1, 0]
    assert "in once" in project.incident("agent-overdue")
    drill("An agent sleeps (`episode = 3`)", command, "outside the sampler")


@pytest.mark.slow
def test_a_learner_lost_between_turns_repeats_only_that_step(calling, drill):
    project = calling(ADD)
    hoard = "import torch; torch.empty(2**60, dtype=torch.uint8)"
    at = "headway.inference.builtin.model_runner:ModelRunner._prefill_continuations"
    command = project.run(
        mcp=[{"command": SERVER}], faults=[{"at": at, "do": KILL, "call": 4}, {"at": at, "do": hoard, "call": 2}]
    )
    assert (lost(project), project.incidents) == ([0, 0, 0], ["learner-died-SIGKILL", "out-of-memory"])
    drill("The learner is killed between turns", command, "The learner .pid", within=1)
