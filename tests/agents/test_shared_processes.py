"""Many episodes of an async agent in one process."""

import pytest

import headway
from kit.runs import sample_of
from kit.scoring import Scoring

AGENT = """
import asyncio, ctypes, os, time, httpx
client = httpx.AsyncClient()

async def misbehave():
    {}

async def run(base_url, api_key):
    headers = {{"x-api-key": api_key}}
    answer = await client.post(f"{{base_url}}/responses", json={{"input": "Hi"}}, headers=headers)
    if "wrong" in answer.text:
        await misbehave()
    await asyncio.sleep(0.3)
    return os.getpid()
"""
FAULTS = {
    "hangs": ("await asyncio.sleep(999)", "did not finish"),
    "blocks": ("time.sleep(999)", "did not finish"),
    "segfaults": ("ctypes.string_at(0)", "SIGSEGV"),
    "exits": ("os._exit(1)", "exit"),
    "raises SystemExit": ("raise SystemExit", "SystemExit"),
}


def sharing(folder, model, **more):
    episodes = {"concurrency": 8, "per_process": 4}
    return Scoring(folder, model=model, agent="agent.py:run", episodes=episodes, **more)


@pytest.mark.slow
def test_episodes_share_as_few_processes_as_per_process_allows(tmp_path, write, tiny):
    write("agent.py", AGENT.format("pass"))
    with sharing(tmp_path, tiny()) as run:
        assert len({rollout.own_reward for rollout in run.converse(["Hello"], 24)} - {None}) in (1, 2)


@pytest.mark.parametrize("fault", sample_of(FAULTS, "segfaults"))
def test_an_episode_that_fails_costs_only_itself(tmp_path, write, tiny, fault):
    statement, message = FAULTS[fault]
    write("agent.py", AGENT.format(statement))
    with sharing(tmp_path, tiny(), deadlines={"episode": 4, "tool": 3}) as run:
        bad, *others = run.converse(["Hello"], 4, first_says="wrong")
    assert message in bad.failure.what
    assert fault == "exits" or "misbehave" in str(bad.failure.evidence)
    assert [(other.failure, len(other.completion.turns)) for other in others] == [(None, 1)] * 3
    if fault in ("blocks", "segfaults"):
        assert "The one whose code was running" in run.notes.text


def test_an_agent_that_is_not_async_cannot_share(tmp_path, write, tiny):
    write("agent.py", "def run(base_url, api_key): pass")
    with pytest.raises(headway.InputError, match="async def"), sharing(tmp_path, tiny()):
        pass
