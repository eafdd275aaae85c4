"""The completions that the report page shows, as plain JSON, and which of them an HTML file has room for."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from headway.episode import Episode, episodes_of
from headway.store.journal import DAMAGE, Journal
from headway.store.run import Run
from headway.types import Group, Message, as_messages, thought_apart
from headway.utils.text import redact, summarize

Json = dict[str, Any]
Place = tuple[str, int]  # "train" or "eval", and a step

_LONGEST_TEXT = 20_000  # of anything that the model did not write
_MOST_GROUPS = 64  # of one step
_STEP_CHARACTERS = 8_000_000
# The most steps of training, and again of evaluation, in a file.
_TROUBLED_STEPS = 200  # with a failed episode or an incident
_OTHER_STEPS = 100


def of_step(run: Run, step: int, *, held_out: bool, characters: int = _STEP_CHARACTERS) -> Json:
    """Return as many of a step's groups as fit in that size, and at least one. Those with failures get room first."""
    journal = Journal(run.path)
    shown: list[Json] = []
    try:
        excerpt = journal.excerpt(step, held_out)
        for number, group in itertools.islice(excerpt.groups, _MOST_GROUPS):
            view = _group(number, group)
            characters -= len(json.dumps(view))
            if shown and characters < 0:
                break
            shown.append(view)
    except FileNotFoundError:
        wanted = "held-out episodes" if held_out else "episodes"
        return _problem(f"{run.path} has no {wanted} of step {step}.")
    except DAMAGE as error:
        return _problem(f"{journal.path(step, held_out)} is damaged: {summarize(error)}")
    shown.sort(key=lambda view: view["number"])
    return {"groups": shown, "total": excerpt.kept, "thinned": excerpt.thinned, "sampled": excerpt.sampled}


def for_file(run: Run, overview: Json, *, characters: int) -> Json:
    """Return the groups of the steps that matter most, by "train/N" and "eval/N", within about that size."""
    places = _by_importance(overview)
    chosen = {}
    for done, (kind, step) in enumerate(places):
        share = characters // (len(places) - done)
        if done == 0:  # the page opens at this step
            share = max(share, characters // 8)
        found = of_step(run, step, held_out=kind == "eval", characters=share)
        chosen[f"{kind}/{step}"] = found
        characters -= len(json.dumps(found))
        if characters <= 0:
            break
    return chosen


def _by_importance(overview: Json) -> list[Place]:
    """Order the kept steps tier by tier. Within a tier, training and evaluation steps take turns."""
    tiers_by_kind = []
    for kind in overview["kept"]:
        tiers_by_kind.append([[(kind, step) for step in tier] for tier in _tiers(overview, kind)])

    places: list[Place] = []
    for same_tier in zip(*tiers_by_kind, strict=True):
        for turn in itertools.zip_longest(*same_tier):
            places += [place for place in turn if place is not None]
    return list(dict.fromkeys(places))


def _tiers(overview: Json, kind: str) -> list[list[int]]:
    """Return the kept "train" or "eval" steps in four tiers, of falling importance.

    These are: the last and first, where each cause of an incident began, those with trouble, and the others.
    """
    kept = overview["kept"][kind]
    metrics = overview["metrics"]
    failed = metrics.get("eval_failed_episodes" if kind == "eval" else "failed_episodes", [])
    troubled = {step for step, count in zip(metrics["step"], failed, strict=False) if count}
    if kind == "train":
        for incident in overview["incidents"]:
            troubled.update(incident["steps"])
    troubled.intersection_update(kept)

    beginnings = []
    for incident in overview["incidents"]:
        for cause in incident["causes"]:
            if steps := troubled.intersection(cause["steps"]):
                beginnings.append(min(steps))

    return [
        _spread(kept, 2),
        beginnings[:_TROUBLED_STEPS],
        _spread(sorted(troubled), _TROUBLED_STEPS),
        _spread(sorted(set(kept) - troubled), _OTHER_STEPS),
    ]


def _spread(steps: Sequence[int], count: int) -> list[int]:
    """Pick up to `count` steps: the last, the first, the middle and so on, so that any prefix covers the run."""
    if not steps:
        return []
    fractions = [1.0, 0.0]
    for depth in range(1, count.bit_length() + 2):
        fractions += [odd / 2**depth for odd in range(1, 2**depth, 2)]
    picked = [steps[round(fraction * (len(steps) - 1))] for fraction in fractions]
    return list(dict.fromkeys(picked))[:count]


def _problem(text: str) -> Json:
    return {"groups": [], "total": 0, "problem": redact(text)}


def _group(number: int, group: Group) -> Json:
    return {
        "number": number,
        "row": group.task.row,
        "used": group.used,
        "prompt": _messages(as_messages(group.task.prompt)),
        "episodes": [_episode(episode) for episode in episodes_of(group, number)],
    }


def _episode(episode: Episode) -> Json:
    return {
        "reward": _finite(episode.reward),
        "rewards": {redact(name): _finite(value) for name, value in episode.rewards.items()},
        "finish": episode.finish,
        "tokens": sum(episode.trained),
        "failure": _bounded(episode.failure or ""),
        "extras": {redact(name): _bounded(value) for name, value in episode.extras.items()},
        "messages": _messages(episode.messages),
    }


def _messages(messages: list[Message]) -> list[Json]:
    """Return the messages with each tool's result named. What the model wrote is never cut."""
    views = []
    tools: dict[str, str] = {}  # the name of the tool, by the id of its call
    for message in map(thought_apart, messages):
        calls = []
        for call in message.get("tool_calls") or []:
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict):
                name = _whole(function.get("name", ""))
                tools[str(call.get("id"))] = name
                calls.append({"name": name, "arguments": _whole(function.get("arguments", ""))})
        role = _bounded(message.get("role", ""))
        content = message.get("content") or ""
        view = {"role": role, "text": _whole(content) if role == "assistant" else _bounded(content), "calls": calls}
        if role == "tool":
            view["tool"] = _bounded(message.get("name") or tools.get(str(message.get("tool_call_id")), ""))
        if reasoning := message.get("reasoning_content"):
            view["reasoning"] = _whole(reasoning)
        views.append(view)
    return views


def _whole(value: object) -> str:
    """Return the value as text, uncut and without secrets.

    Control characters stay: the page marks them, so that they cannot be taken for typed escapes.
    """
    return redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _bounded(value: object) -> str:
    """Return the value as text without secrets, and without its middle if it is too long."""
    text = _whole(value)
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[The report leaves out {len(text) - _LONGEST_TEXT:,} characters here.]\n{text[-half:]}"


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
