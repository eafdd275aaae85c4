"""Whole runs of thinking models, and runs with the user's own chat template."""

import json
import re
import shutil

import pytest
import transformers

import headway
from headway.config import settings
from headway.report import replies
from kit import models, thinkers
from kit.thinkers import THOUGHT

ANSWERS = ["xxx", "yyy"]
SCRIPTS = {
    "gemma4_v10": ["<|channel>", f"thought\n{THOUGHT}\n", "<channel|>", ANSWERS, "<turn|>"],
    "qwen3_5_think": [f"{THOUGHT}\n", "</think>", ANSWERS, "<|im_end|>"],
}
REWARD = """
def low(completions, reasoning_content, answer_content, log_extra):
    log_extra("seen", zip(completions, reasoning_content, answer_content))
    return [0.0] * len(completions)
"""
AGENT = """
from openai import OpenAI

def run(task, base_url, api_key):
    create = OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    tools = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}]
    first = create(model="policy", messages=task["prompt"], tools=tools).choices[0].message
    assert (first.reasoning_content, first.content) == ("Maybe 41. No.", None)
    sent = first.model_dump(exclude_none=True, exclude=["reasoning_content"] if task["n"] % 2 else [])
    assert "answer_content" not in sent
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "found"}
    chunks = create(model="policy", messages=[*task["prompt"], sent, result], tools=tools, stream=True)
    return float(next(iter(chunks)).choices[0].delta.reasoning_content == "Maybe 41. No.")
"""


def thinker(project, name, script):
    rows = [{"prompt": [{"role": "user", "content": f"Row {n}"}], "n": n, "answer": "xxx"} for n in range(2)]
    project.write_rows("data.jsonl", rows)
    model = thinkers.write(project.folder / "thinker", name, *script)
    project.settings |= {"model": model, "steps": 1, "chat_template_args": {"enable_thinking": True}}


@pytest.mark.parametrize("name", SCRIPTS)
def test_thought_and_answer_reach_rewards_the_judge_the_journal_and_the_report(project, judge, name):
    thinker(project, name, SCRIPTS[name])
    project.reward(REWARD)
    tagged = {"use": "format", "args": {"pattern": r"<think>.*</think>xxx"}}
    answer_only = {"use": "exact", "name": "answer_only", "args": {"answer_only": True}}
    project.here(rewards=["rewards.py:low", tagged, "exact", answer_only], judge=judge.settings)

    run = headway.open_run(project.out)
    episodes = run.episodes(1)
    hidden = thinkers.FAMILIES[name].hides_thought
    assert {episode.answer for episode in episodes} == set(ANSWERS)
    for episode in episodes:
        answer, right = episode.answer, episode.answer == "xxx"
        text = answer if hidden else f"{THOUGHT}\n</think>{answer}"
        message = {"role": "assistant", "content": text, "reasoning_content": THOUGHT, "answer_content": answer}
        assert (episode.thought, episode.text, episode.messages) == (THOUGHT, text, [message])
        assert episode.extras["seen"] == [[message], THOUGHT, answer]
        scores = [episode.rewards[reward] for reward in ("format", "answer_only", "exact")]
        assert scores == [right, right, right and hidden]

    shown = re.findall(r'^<episode id="\d+">\n(.*)$', judge.requests[0]["messages"][-1]["content"], re.M)
    expected = [[{"role": "assistant", "content": answer, "reasoning_content": THOUGHT}] for answer in ANSWERS]
    assert sorted(map(json.loads, shown), key=str) == expected
    groups = replies.of_step(run, 1, held_out=False)["groups"]
    views = [episode["messages"][0] for group in groups for episode in group["episodes"]]
    assert [(view["reasoning"], view["text"]) for view in views] == [(THOUGHT, each.answer) for each in episodes]


def test_a_text_prompts_reward_gets_a_cut_off_thought_unless_a_column_has_that_name(project):
    thinker(project, "qwen3_5_think", SCRIPTS["qwen3_5_think"])
    project.reward(REWARD)
    for column, thought in (({}, THOUGHT), ({"reasoning_content": "the row's"}, "the row's")):
        project.write_rows("data.jsonl", [{"prompt": f"Row {n}"} | column for n in range(2)])
        project.here(chat=True, sampling={"max_new_tokens": 1}, out=f"run{len(column)}")
        episode = headway.open_run(project.folder / f"run{len(column)}").episodes(1)[0]
        assert episode.extras["seen"] == [f"{THOUGHT}\n", thought, ""]


def test_an_agent_gets_the_thought_apart_and_its_episode_stays_one_sequence(project):
    call = '<tool_call>\n{"name":"search","arguments":{}}\n</tool_call>'
    thinker(project, "qwen3", ["<think>", f"\n{THOUGHT}\n", "</think>", call, "<|im_end|>"])
    (project.folder / "agent.py").write_text(AGENT)
    project.reward(REWARD)
    project.here(agent="agent.py:run", group_size=2, episodes={"concurrency": 1})
    episodes = headway.open_run(project.out).episodes(1)
    assert {episode.row for episode in episodes} == {0, 1}
    for episode in episodes:
        assert (episode.failure, episode.rewards["agent"], len(episode.sequences)) == (None, 1, 1)
        messages, thought, _ = episode.extras["seen"]
        assert (messages[0]["content"], thought) == (f"<think>\n{THOUGHT}\n</think>", THOUGHT)


def test_the_users_template_is_used_and_a_resume_compares_its_text(project):
    template = "Mine: " + models.TEMPLATE
    (project.folder / "mine.jinja").write_text(template)
    project.here(chat=True, chat_template="mine.jinja", steps=1)
    run = headway.open_run(project.out)
    decode = transformers.AutoTokenizer.from_pretrained(project.settings["model"]).decode
    assert decode(run.episodes(1)[0].token_ids).startswith("Mine: <|start|>user")
    assert run.config["chat_template"] == template

    shutil.move(project.folder / "mine.jinja", project.folder / "moved.jinja")
    project.here(chat_template="moved.jinja", steps=2)
    (project.folder / "moved.jinja").write_text(template + "!")
    assert "chat_template is not the one" in project.here(steps=3, code=2)


def test_the_users_template_is_saved_with_the_result(project):
    template = "Mine: " + models.TEMPLATE
    project.here(chat=True, chat_template=template, steps=1)
    project.here("export", "run", "exported")
    for folder in (project.out / "final", project.folder / "exported"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == template


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("missing.jinja", 'missing.jinja" is not a file'),
        ("rewards.py", "holds no Jinja template"),
        ("a\n{% for m in messages %}", "not valid Jinja. Fix its line 2"),
        ("{% for m in messages %}{{ m.text }}{% endfor %}", "leaves out the user's message"),
        ("{{ raise_exception('Only poems') }}", "refused this prompt (TemplateError: Only poems)"),
    ],
)
def test_a_bad_template_is_refused_at_once(project, template, message):
    assert message in project.here(chat=True, chat_template=template, code=2)


def test_a_template_is_read_from_a_tokenizer_config(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": models.TEMPLATE}))
    given = {"model": "m", "data": ["x"], "rewards": ["length"], "chat_template": tmp_path / "tokenizer_config.json"}
    assert settings.load(None, given).chat_template == models.TEMPLATE
