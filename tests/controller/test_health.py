"""Warnings about a run that moves but cannot learn."""

import asyncio

import transformers

import headway
from headway.config import settings
from headway.controller import health, metrics
from headway.types import Group, Score, Task
from kit import models
from kit.scoring import Notes, reply_of


def warnings_after(steps, parts, **given):
    """parts(step, n) gives the rewards of a step's two replies. Return the step of each warning, by its kind."""
    config, notes = settings.load(None, {"model": "m", "data": ["x"], "rewards": ["length"]} | given), Notes()
    watcher = health.HealthMonitor(config, None, notes)
    for step in range(1, steps + 1):
        scores = [Score(total=sum(filter(None, parts(step, n).values())), parts=parts(step, n)) for n in range(2)]
        task = Task(row=0, prompt="x", prompt_ids=reply_of([1]).ids, columns={})
        groups = [Group(task=task, completions=[reply_of([1])] * 2, texts=["a"] * 2, scores=scores, version=0)]
        line = metrics.of_groups(groups) | {"step": step, "loss": 0.0, "lag": 0}
        asyncio.run(watcher.review(line, groups, last=step == steps))
    return [(incident.kind, incident.step) for incident in notes.incidents]


def test_a_reward_that_never_varies_beside_one_that_does_is_warned_about_once():
    def parts(step, n):
        return {"alive": n, "dead": 0.0, "absent": None, "late": float(step == 4 and n), "overlong": 0.0}

    assert warnings_after(12, parts) == [("warning-constant-dead", 5), ("warning-constant-absent", 5)]
    assert warnings_after(2, lambda _, n: {"alive": n, "dead": 1.0}) == [("warning-constant-dead", 2)]
    unweighted = [{"use": "length", "weight": 0}]
    assert warnings_after(6, lambda _, n: {"alive": n, "length": 1.0}, rewards=unweighted) == []


def test_a_warning_is_dated_by_the_step_that_it_is_about():
    assert warnings_after(8, lambda *_: {"a": 1.0, "b": 0.0}) == [("warning-tied", 3)]


def test_only_a_raw_reward_sees_special_tokens_and_the_other_is_warned_about(project):
    model = models.write_caller(project.folder / "thinker", "</think>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["</think>"]})
    tokenizer.chat_template = models.TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    tokenizer.save_pretrained(model)
    project.reward("def low(completions): return [bool(re.match('(?s)<think>.*</think>', c)) for c in completions]")
    thought = {"use": "rewards.py:low"}
    output = project.here(model=model, chat=True, rewards=[thought, thought | {"name": "raw", "raw": True}])
    assert output.count("so it teaches nothing") == 1
    assert "The reward low has been 0.0 for every reply in 5 steps" in output
    closing = tokenizer.convert_tokens_to_ids("</think>")
    for episode in headway.open_run(project.out).episodes(1):
        assert episode.rewards["raw"] == (closing in episode.token_ids)
