"""A server behind a reward, a tool or an environment is waited for like a judge, and no prompt is blamed."""

import pytest

import headway
from headway.data import loader
from headway.types import DataCursor
from kit.models import call
from kit.runs import sample_of
from kit.scoring import Scoring, results_of

CLIENT = """
import functools, urllib.request
def ask(url={url!r}): return int(urllib.request.urlopen(url).read())
def reward(completions): return [ask() for _ in completions]
@functools.cache
def remembered(text): return ask()
def cached(completions): return [remembered(text) for text in completions]
def look() -> int: return ask()
def fetch(url: str) -> int: return ask(url)
class Game:
    def reset(self): ask()
    def move(self) -> int: return 1
"""


@pytest.fixture
def scoring(tmp_path, write, server):
    write("client.py", CLIENT.format(url=server.url))
    return lambda **given: Scoring(tmp_path, **{"deadlines": {"outage": 30}} | given)


@pytest.mark.parametrize("fault", sample_of(["stopped", "503", "silent"], "stopped", "503"))
def test_a_rewards_outage_loses_nothing(scoring, server, fault):
    with scoring(rewards=["client.py:reward"], deadlines={"reward": 2}) as run:
        run.score(["a"])
        server.fail_until_noticed(fault, run.notes)
        assert run.totals(["a", "b"], ["c", "d"]) == [1] * 4
    assert "The server behind the reward reward is back" in run.notes.text
    assert [incident.kind.split("-")[0] for incident in run.notes.incidents] == ["outage"]


@pytest.mark.parametrize("answered", sample_of([False, True], True))
def test_an_outage_is_seen_at_the_first_step_and_behind_a_cache(scoring, server, answered):
    with scoring(rewards=["client.py:cached"]) as run:
        if answered:
            run.score(["a"])
        server.fail_until_noticed("stopped", run.notes)
        assert run.totals(["b"], ["c"]) == [1, 1]


def test_a_server_that_answers_once_and_goes_silent_is_not_tried_on_every_sample(scoring, server):
    server.script, server.mode = ["200"], "silent"
    with scoring(
        rewards=[{"use": "client.py:reward", "batch": "sample"}], deadlines={"reward": 0.5, "outage": 0.1}
    ) as run:
        with pytest.raises(headway.GaveUpError, match=r"(?s)has been down.*deadlines.outage.*in ask"):
            run.score(*[["a", "b"]] * 8)
        assert server.requests < 12


def test_a_sample_that_its_server_refuses_is_no_outage(scoring, write):
    write(
        "r.py",
        """
        def f(completions):
            if "bad" in completions: raise ConnectionResetError
            return [1] * len(completions)
        """,
    )
    with scoring(rewards=[{"use": "r.py:f", "batch": "step"}]) as run:
        assert run.totals(["bad", "a"], ["b", "c"]) == [None, 1, 1, 1]
    assert "Waiting up to" not in run.notes.text


def test_a_prompt_is_blamed_only_while_the_reward_works_on_others(scoring, write):
    write("r.py", "import os\ndef f(n):\n    assert not os.path.exists('broken') and n != [1]\n    return [1]")
    with scoring(rewards=["r.py:f"]) as run:
        assert list(loader.strike(DataCursor(), run.score(["a"], ["a"])).strikes) == ["1"]
        write("broken")
        assert not loader.strike(DataCursor(), run.score(["a"])).strikes


@pytest.mark.parametrize(
    ("fault", "retry"),
    sample_of([("stopped", False), ("stopped", True), ("503", True)], ("stopped", False), ("503", True)),
)
def test_a_tools_outage_costs_at_most_the_call_that_may_not_be_repeated(scoring, server, tiny, fault, retry):
    tools = [{"use": "client.py:look", "retry": retry}]
    with scoring(model=tiny(), rewards=["length"], tools=tools, episodes={"concurrency": 1}) as run:
        run.play(call("look"), 1)
        server.fail_until_noticed(fault, run.notes)
        rollouts = run.play(call("look"), 4)
    assert results_of(rollouts) == ["1"] * (4 if retry else 3)
    assert [rollout.failure.remote for rollout in rollouts if rollout.failure] == [True] * (not retry)
    assert "The server behind the tool look is back" in run.notes.text


@pytest.mark.slow
def test_an_address_that_the_model_chose_is_no_outage(scoring, server, tiny):
    server.stop()
    with scoring(model=tiny(), rewards=["length"], tools=["client.py:fetch"]) as run:
        (result,) = results_of(run.play(call("fetch", url=server.url), 1))
    assert "Connection refused" in result
    assert not run.notes.incidents


@pytest.mark.slow
def test_an_environment_is_reset_once_its_server_is_back(scoring, server, tiny):
    with scoring(model=tiny(), environment="client.py:Game", episodes={"concurrency": 2}) as run:
        server.fail_until_noticed("stopped", run.notes)
        assert results_of(run.play(call("move"), 4)) == ["1"] * 4


@pytest.mark.slow
def test_a_silent_tool_that_cannot_be_tried_ends_the_run_early(scoring, server, tiny):
    server.mode = "silent"
    settings = {"tools": ["client.py:look"], "episodes": {"concurrency": 1}, "deadlines": {"tool": 1}}
    with (
        scoring(model=tiny(), rewards=["length"], **settings) as run,
        pytest.raises(headway.GaveUpError, match="10 episodes in a row timed out"),
    ):
        run.play(call("look"), 20)
