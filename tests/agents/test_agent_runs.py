"""Whole runs with tools, environments, a real MCP server, a judge, and an agent that uses the openai client."""

import json
import sys
from pathlib import Path
from statistics import fmean

import pytest
import transformers

import headway
from kit import models
from kit.judge_server import fair
from kit.models import call
from kit.runs import sample_of

SERVER = [sys.executable, str(Path(models.__file__).with_name("mcp_server.py"))]
TOOLS = '''
async def add(a: int, b: int) -> int:
    """Add."""
    return a + b

def shout(times: int) -> str:
    return "o" * (100 // times)

class Counter:
    def __init__(self):
        self._handle = open(__file__)  # cannot be sent to a reward
    def reset(self, n, **_):
        self.count = n
        return f" from {n}"
    def bump(self) -> int:
        """Count one more."""
        self.count += 1
        return self.count
    def get_reward(self):
        return self.count

def counted(environments):
    return [environment.count for environment in environments]
'''


def episodes_of(project):
    run = headway.open_run(project.out)
    return [episode for step in range(1, run.step + 1) for episode in run.episodes(step)]


def results_of(project):
    return {m["content"] for episode in episodes_of(project) for m in episode.messages if m["role"] == "tool"}


def assert_on_policy(project):
    """The learner gives each trained token the log-prob that the sampler did, so both saw the same ids."""
    assert max(line["sampler_gap"] for line in project.metrics if line.get("updates")) < 1e-4
    assert not any(line.get("failed_episodes") for line in project.metrics)


@pytest.mark.parametrize("algorithm", sample_of(["grpo", "ppo"], "grpo"))
def test_the_model_learns_from_its_bad_calls(calling, algorithm):
    good, broken = call("add", a=1, b=2), "<tool_call>{oops</tool_call>"
    project = calling(good, broken, call("ad"), call("shout", times=0), call("shout", times=1))
    (project.folder / "tools.py").write_text(TOOLS)
    project.reward("def low(completions): return [any(m['content'] == '3' for m in said) for said in completions]")
    bounds = {"max_turns": 3, "max_tool_chars": 90}
    project.here(
        tools=["tools.py:add", "tools.py:shout"],
        episodes=bounds,
        algorithm=algorithm,
        steps=14,
        group_size=8,
        lora={"rank": 0},
        sampling={"max_new_tokens": 2},
    )
    assert_on_policy(project)
    rewards, seen = [line["reward"] for line in project.metrics], results_of(project)
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.3
    assert {"3", f"{'o' * 45} … {'o' * 45}"} < seen
    for text in ("Did you mean", "ZeroDivisionError", "Expecting property name"):
        assert text in " ".join(seen)
    decode = transformers.AutoTokenizer.from_pretrained(project.settings["model"]).decode
    for episode in episodes_of(project):
        trained = [n for n, flag in zip(episode.token_ids, episode.trained, strict=True) if flag]
        turns = sum(message["role"] == "assistant" for message in episode.messages)
        assert turns <= len(trained) <= 2 * turns <= 6
        assert "tool_response" not in decode(trained)


def test_an_environment_keeps_each_episodes_state(calling):
    project = calling(call("bump"))
    (project.folder / "tools.py").write_text(TOOLS)
    project.here(environment="tools.py:Counter", rewards=["tools.py:counted"], eval={"data": "data.jsonl", "limit": 2})
    assert_on_policy(project)
    decode = transformers.AutoTokenizer.from_pretrained(project.settings["model"]).decode
    for episode in episodes_of(project):
        counts = [int(message["content"]) for message in episode.messages if message["role"] == "tool"]
        assert counts == list(range(episode.row + 1, episode.row + 1 + len(counts)))
        assert episode.rewards == dict.fromkeys(["counted", "environment"], episode.row + len(counts))
        assert f"says from {episode.row}" in decode(episode.token_ids)
    assert max(line.get("turns_mean", 0) for line in project.metrics) > 1.5


def test_episodes_do_not_wait_for_each_other(calling):
    """The first call returns only once another episode has made three, which takes it two more turns."""
    project = calling(call("tick"))
    (project.folder / "tools.py").write_text(
        "import os, time\n"
        "class Gate:\n"
        "    def reset(self): self._ticks = 0\n"
        "    def tick(self):\n"
        "        self._ticks += 1\n"
        "        if self._ticks == 3: open('open', 'w')\n"
        "        try: os.mkdir('first')\n"
        "        except FileExistsError: return\n"
        "        while not os.path.exists('open'): time.sleep(0.05)\n"
    )
    project.here(
        environment="tools.py:Gate", episodes={"max_turns": 4}, sampling={"max_new_tokens": 1}, steps=1, group_size=64
    )
    assert (project.folder / "open").exists()
    assert project.metrics[0]["failed_episodes"] == 0


def test_mcp_tools_and_a_judge(calling, judge):
    project = calling(call("add", a=1, b=2), call("add", a=-1, b=0))
    judge.mode, judge.script = "no schemas", ["429", "500", "prose", "15"]
    judge.seconds = 0.3  # since groups reach it one by one
    settings = {"judge": judge.settings | {"concurrency": 2, "weight": 2}, "rewards": ["length"], "prompts_per_step": 4}
    output = project.here(mcp=[{"command": SERVER}], eval={"data": "data.jsonl", "every": 1}, **settings)
    assert "Tools: unused, add" in output
    assert results_of(project) == {"3", '{"error": "no negative sums"}'}
    assert_on_policy(project)
    assert judge.most_busy == 2
    for episode in episodes_of(project):
        assert episode.reward == pytest.approx(2 * episode.rewards["judge"] + episode.rewards["length"])
    judged = {
        episode.group for episode in headway.open_run(project.out).episodes(2) if episode.extras["judge"] == "counted"
    }
    assert project.metrics[2]["judge_prompt_tokens"] == 100 * len(judged) > 0


def test_a_judge_teaches_and_evaluation_is_a_win_rate(project, judge):
    project.settings["model"] = models.write_caller(project.folder / "caller", "zz", "yy", "yz")
    project.here(judge=judge.settings, rewards=None, steps=8, group_size=8, eval={"data": "data.jsonl", "every": 4})
    for episode in episodes_of(project):
        assert episode.reward == fair(episode.messages) or episode.extras["judge"] != "counted"
    run = headway.open_run(project.out)
    pairs = zip(run.episodes(8, held_out=True), run.episodes(0, held_out=True), strict=True)
    margins = [fair(new.messages) - fair(old.messages) for new, old in pairs]
    expected = fmean((margin > 0) + (margin == 0) / 2 for margin in margins)
    assert project.metrics[0]["eval_win_rate"] == 0.5 < expected == project.metrics[-1]["eval_win_rate"]
    firsts = [request["messages"][1]["content"].splitlines()[4] for request in judge.requests[-10:]]
    assert (
        0
        < sum(json.loads(first) == new.messages for first in firsts for new in run.episodes(8, held_out=True)[:1])
        < 10
    )
    output = project.here("eval", "run", "--json")
    assert json.loads(output[output.index("{\n") :])["win_rate"] == expected


@pytest.mark.parametrize(
    ("change", "key", "message"),
    [
        ({"url": "http://127.0.0.1:9/v1"}, "open-sesame", "at http://127.0.0.1:9/v1 could not be reached"),
        ({"model": "foolish"}, "open-sesame", "404 (no such model)"),
        ({}, "private-but-wrong", "401 (bad key [redacted])"),
        ({}, "", "PASS_PHRASE, which is not set"),
    ],
)
def test_a_wrong_judge_fails_before_step_1(project, judge, monkeypatch, change, key, message):
    monkeypatch.setenv("PASS_PHRASE", key)
    assert message in project.here(code=2, judge=judge.settings | change)
    assert not project.out.exists()


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": ["python", "absent.py"]}, "No such file"),
        ({"command": SERVER, "only": ["ad"]}, 'Did you mean "add"?'),
        ({"url": "http://127.0.0.1:9/mcp"}, "http://127.0.0.1:9/mcp failed"),
    ],
)
def test_a_wrong_mcp_server_fails_before_step_1(project, server, message):
    assert message in project.here(code=2, mcp=[server])


AGENT = """
import json, openai

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

def run(task, base_url, api_key):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": task["prompt"]}]
    assert base_url.startswith("http://127.0.0.1:")
    try:
        client.with_options(api_key="guess").chat.completions.create(model="m", messages=messages)
        return None
    except openai.AuthenticationError:
        print(api_key)
    for turn in range(3):
        if task["n"] % 2:
            options = {"stream": True, "stream_options": {"include_usage": True}}
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in client.chat.completions.create(model="m", messages=messages, tools=TOOLS, **options):
                state.handle_chunk(chunk)
            answer = state.current_completion_snapshot
        else:
            answer = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        assert answer.usage.completion_tokens > 0
        messages.append(message := answer.choices[0].message)
        for call in message.tool_calls or []:
            result = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        messages += [] if message.tool_calls else [{"role": "user", "content": "Go on."}]
    return str(messages).count("'3'")
"""


def test_an_openai_agent_trains_on_exactly_the_sampled_ids(calling):
    project = calling(call("add", a=1, b=2))
    (project.folder / "agent.py").write_text(AGENT)
    note = "if args[0].episode is not None: print([args[0].episode, args[0].ids], file=open('sampled', 'a'))"
    spy = {"at": "headway.inference.builtin.sequence:Sequence.completion", "do": note, "times": 9999}
    project.run(agent="agent.py:run", rewards=None, episodes={"concurrency": 2}, faults=[spy], steps=2)
    assert_on_policy(project)
    turns = [json.loads(line) for line in (project.folder / "sampled").read_text().splitlines()]
    episodes = headway.open_run(project.out).episodes(1)
    assert len(turns) == 2 * 8 * 3
    for number, episode in enumerate(episodes):
        sampled = [token for owner, ids in turns[:24] if owner == number for token in ids]
        assert [n for n, flag in zip(episode.token_ids, episode.trained, strict=True) if flag] == sampled
        assert episode.reward == sum(message["role"] == "tool" for message in episode.messages) + len(
            episode.messages[-1].get("tool_calls", [])
        )
    assert {episode.row % 2 for episode in episodes_of(project) if episode.reward} == {0, 1}  # streamed and not
    assert any(len(episode.sequences) == 1 and episode.reward for episode in episodes)
    assert "sk-" not in (project.out / "logs" / "user-code.log").read_text()
