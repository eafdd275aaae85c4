"""What the report page shows of a run, as plain JSON."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from headway.core.errors import InputError
from headway.core.settings import flatten
from headway.core.text import safe, shorten
from headway.core.types import Episode, Message, as_messages
from headway.store import incidents
from headway.store.journal import Journal
from headway.store.run import Run

Json = dict[str, Any]

_LONGEST_TEXT = 20_000
_MOST_GROUPS = 64  # of one step


def names(runs: Sequence[Run]) -> list[str]:
    """Return the shortest endings of the runs' paths that tell them apart."""
    for depth in range(1, max(len(run.path.parts) for run in runs) + 1):
        found = ["/".join(run.path.parts[-depth:]) for run in runs]
        if len(set(found)) == len(found):
            break
    return [safe(name) for name in found]


def overview(run: Run, name: str) -> Json:
    lines, status, journal, settings = run.metrics(), run.status(), Journal(run.path), {}
    with contextlib.suppress(InputError):  # a run that is still starting has none
        settings = flatten(run.config)
    for feature, found in status["features"].items():
        settings[safe(f"features.{feature}")] = "on" if found["on"] else f"off, because {found['why']}"
    measures = dict.fromkeys(key for line in lines for key, value in line.items() if _number(value) is not None)
    doing = next((p["doing"] for p in status["processes"] if p["role"] == "controller"), "")
    return {
        "name": name,
        **{key: status[key] for key in ("state", "step", "steps")},
        "message": safe(status["message"] or doing),
        "settings": {key: safe(json.dumps(value, ensure_ascii=False, default=str)) for key, value in settings.items()},
        "metrics": {safe(key): [_number(line.get(key)) for line in lines] for key in ("step", *measures)},
        "incidents": _incidents(run),
        "kept": {"train": journal.steps(), "eval": journal.steps(held_out=True)},
    }


def groups(run: Run, step: int, *, held_out: bool) -> Json:
    try:
        episodes = run.episodes(step, held_out=held_out)
    except InputError as error:
        return {"groups": [], "total": 0, "problem": safe(str(error))}
    found = [list(members) for _, members in itertools.groupby(episodes, key=lambda episode: episode.group)]
    shown = [
        {"prompt": [_message(m) for m in as_messages(members[0].prompt)], "episodes": [_episode(e) for e in members]}
        for members in found[:_MOST_GROUPS]
    ]
    return {"groups": shown, "total": len(found)}


def some_groups(run: Run, kept: Json, *, steps: int, characters: int) -> Json:
    """Return the groups of steps spread over the whole run, by "train/N" and "eval/N", within about that size."""
    turns = itertools.zip_longest(*([(kind, step) for step in _spread(kept[kind], steps)] for kind in kept))
    chosen = {}
    for kind, step in filter(None, itertools.chain.from_iterable(turns)):
        chosen[f"{kind}/{step}"] = found = groups(run, step, held_out=kind == "eval")
        while len(found["groups"]) > 1 and len(json.dumps(found)) > characters / 4:
            del found["groups"][len(found["groups"]) // 2 :]
        if (characters := characters - len(json.dumps(found))) <= 0:
            break
    return chosen


def _spread(steps: list[int], count: int) -> list[int]:
    """Return the last, the first, the middle and so on, so that any beginning of the list covers the run."""

    def places() -> Iterator[float]:
        yield from (1, 0)
        for depth in range(1, count.bit_length() + 2):
            yield from (odd / 2**depth for odd in range(1, 2**depth, 2))

    return list(dict.fromkeys(steps[round(place * (len(steps) - 1))] for place in places()))[:count] if steps else []


def _incidents(run: Run) -> list[Json]:
    steps, found = incidents.timeline(run.path), []
    for path in sorted(run.path.glob("incidents/*.md")):
        text = safe(path.read_text(encoding="utf-8", errors="replace"))
        summary = re.sub(r"\\([<(])", r"\1", "".join(text.split("\n\n")[2:3]))
        found.append(
            {
                "kind": safe(path.stem),
                "count": incidents.times_seen(text),
                "steps": steps.get(path.stem, []),
                "summary": summary,
                "text": text,
            }
        )
    return found


def _episode(episode: Episode) -> Json:
    return {
        "reward": _number(episode.reward),
        "rewards": {safe(name): _number(value) for name, value in episode.rewards.items()},
        "finish": episode.finish,
        "tokens": sum(episode.trained),
        "failure": _text(episode.failure or ""),
        "extras": {safe(name): _text(value) for name, value in episode.extras.items()},
        "messages": [_message(message) for message in episode.messages],
    }


def _message(message: Message) -> Json:
    calls = [call.get("function", call) for call in message.get("tool_calls") or [] if isinstance(call, dict)]
    return {
        "role": _text(message.get("role", "")),
        "text": _text(message.get("content") or ""),
        "calls": [
            {"name": _text(call.get("name", "")), "arguments": _text(call.get("arguments", ""))} for call in calls
        ],
    }


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return shorten(safe(text), _LONGEST_TEXT)


def _number(value: object) -> float | None:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value if isinstance(value, int) else None
