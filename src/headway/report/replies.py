"""The replies that the report page shows, as plain JSON, and which of them a file has room for."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from headway.store.journal import DAMAGE, Journal
from headway.store.run import Run
from headway.types import Episode, Group, Message, as_messages
from headway.utils.text import redact, summarize

Json = dict[str, Any]
Place = tuple[str, int]  # "train" or "eval", and a step

_LONGEST_TEXT = 20_000  # of anything that the model did not write
_MOST_GROUPS = 64  # of one step
_STEP_CHARACTERS = 8_000_000
_TROUBLED_STEPS, _OTHER_STEPS = 200, 100  # of training, and again of evaluation, in a file


def of_step(run: Run, step: int, *, held_out: bool, characters: int = _STEP_CHARACTERS) -> Json:
    """Return as many of a step's groups as fit in that size, and at least one. Those with failures get room first."""
    journal, shown = Journal(run.path), list[Json]()
    try:
        excerpt = journal.excerpt(step, held_out)
        for number, group in itertools.islice(excerpt.groups, _MOST_GROUPS):
            view = _group(number, group)
            characters -= len(json.dumps(view))
            if shown and characters < 0:
                break
            shown.append(view)
    except FileNotFoundError:
        return _problem(f"{run.path} has no {'held-out ' * held_out}episodes of step {step}.")
    except DAMAGE as error:
        return _problem(f"{journal.path(step, held_out)} is damaged: {summarize(error)}")
    shown.sort(key=lambda view: view["number"])
    return {"groups": shown, "total": excerpt.kept, "thinned": excerpt.thinned, "sampled": excerpt.sampled}


def for_file(run: Run, overview: Json, *, characters: int) -> Json:
    """Return the groups of the steps that matter most, by "train/N" and "eval/N", within about that size."""
    places, chosen = _by_importance(overview), {}
    for done, (kind, step) in enumerate(places):
        share = characters // (len(places) - done)
        if done == 0:  # the page opens at this step
            share = max(share, characters // 8)
        chosen[f"{kind}/{step}"] = found = of_step(run, step, held_out=kind == "eval", characters=share)
        characters -= len(json.dumps(found))
        if characters <= 0:
            break
    return chosen


def _by_importance(overview: Json) -> list[Place]:
    """Order steps: the last and first, where each cause of an incident began, those with trouble, and then others."""
    metrics = overview["metrics"]
    causes = [cause["steps"] for incident in overview["incidents"] for cause in incident["causes"]]
    ends, beginnings, troubled, others = (list[list[Place]]() for _ in range(4))
    for kind, kept in overview["kept"].items():
        failed = metrics.get("eval_failed_episodes" if kind == "eval" else "failed_episodes", [])
        trouble = {step for step, count in zip(metrics["step"], failed, strict=False) if count}
        if kind == "train":
            trouble.update(*(incident["steps"] for incident in overview["incidents"]))
        trouble.intersection_update(kept)
        firsts = [min(found) for steps in causes if (found := trouble.intersection(steps))]
        ends.append([(kind, step) for step in _spread(kept, 2)])
        beginnings.append([(kind, step) for step in firsts[:_TROUBLED_STEPS]])
        troubled.append([(kind, step) for step in _spread(sorted(trouble), _TROUBLED_STEPS)])
        others.append([(kind, step) for step in _spread(sorted(set(kept) - trouble), _OTHER_STEPS)])
    in_turn = (itertools.zip_longest(*tier) for tier in (ends, beginnings, troubled, others))
    return list(dict.fromkeys(place for tier in in_turn for pair in tier for place in pair if place))


def _spread(steps: Sequence[int], count: int) -> list[int]:
    """Return the last, the first, the middle and so on, so that any beginning of the list covers the run."""

    def places() -> Iterator[float]:
        yield from (1, 0)
        for depth in range(1, count.bit_length() + 2):
            yield from (odd / 2**depth for odd in range(1, 2**depth, 2))

    return list(dict.fromkeys(steps[round(place * (len(steps) - 1))] for place in places()))[:count] if steps else []


def _problem(text: str) -> Json:
    return {"groups": [], "total": 0, "problem": redact(text)}


def _group(number: int, group: Group) -> Json:
    return {
        "number": number,
        "row": group.task.row,
        "used": group.used,
        "prompt": _messages(as_messages(group.task.prompt)),
        "episodes": [_episode(episode) for episode in group.episodes(number)],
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
    views, tools = [], dict[object, str]()
    for message in messages:
        calls = []
        for call in message.get("tool_calls") or []:
            if isinstance(call, dict) and isinstance(function := call.get("function", call), dict):
                name = tools[str(call.get("id"))] = _whole(function.get("name", ""))
                calls.append({"name": name, "arguments": _whole(function.get("arguments", ""))})
        role, content = _bounded(message.get("role", "")), message.get("content") or ""
        view = {"role": role, "text": _whole(content) if role == "assistant" else _bounded(content), "calls": calls}
        if role == "tool":
            view["tool"] = _bounded(message.get("name") or tools.get(str(message.get("tool_call_id")), ""))
        if reasoning := message.get("reasoning_content"):
            view["reasoning"] = _whole(reasoning)
        views.append(view)
    return views


def _whole(value: object) -> str:
    """Control characters stay: the page marks them, so that they cannot be taken for typed escapes."""
    return redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _bounded(value: object) -> str:
    text, half = _whole(value), _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:half]}\n[The report leaves out {len(text) - _LONGEST_TEXT:,} characters here.]\n{text[-half:]}"


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
