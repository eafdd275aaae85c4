"""The completions that the report page shows, as plain JSON, and which of them an HTML file has room for."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from headway import content
from headway.episode import Episode, episodes_of
from headway.picture import Picture
from headway.report.finding import Hit
from headway.report.thumbnails import thumbnail
from headway.run import Run
from headway.store import journal_skim
from headway.store.journal import DAMAGE, Journal
from headway.types import Completion, Group, Message, Task, thought_apart
from headway.utils.text import redact, summarize

Json = dict[str, Any]
Place = tuple[str, int]  # "train" or "eval", and a step

_LONGEST_TEXT = 20_000  # of anything that the model did not write
_MOST_GROUPS = 64  # of one step
_MOST_PICTURES = 64  # of one group
_STEP_CHARACTERS = 8_000_000
# The most steps of training, and again of evaluation, in a file.
_TROUBLED_STEPS = 200  # with a failed episode or an incident
_OTHER_STEPS = 100


def of_step(
    run: Run,
    step: int,
    *,
    held_out: bool,
    characters: int = _STEP_CHARACTERS,
    embedded: Collection[str] = (),
    wanted: int | None = None,
) -> Json:
    """Return as many of a step's groups as fit in that size, and at least one.

    The group whose number is `wanted` gets room first, and then those with failures.

    The groups name their pictures by key. "pictures" has a thumbnail for each, unless it is `embedded` already.
    """
    journal = Journal(run.path)
    shown: list[Json] = []
    thumbnails: Json = {}
    try:
        excerpt = journal.excerpt(step, held_out)
        groups = excerpt.groups
        if wanted is not None and (first := journal_skim.shown_group(journal.path(step, held_out), wanted)):
            groups = itertools.chain([(wanted, first)], (pair for pair in excerpt.groups if pair[0] != wanted))
        for number, group in itertools.islice(groups, _MOST_GROUPS):
            view = _group(number, group)
            pictures = _pictures_of(group)[:_MOST_PICTURES]
            new = {
                each.key: thumbnail(each)
                for each in pictures
                if each.key not in embedded and each.key not in thumbnails
            }
            characters -= len(json.dumps([view, new]))
            if shown and characters < 0:
                break
            shown.append(view)
            thumbnails |= new
    except FileNotFoundError:
        missing = "held-out episodes" if held_out else "episodes"
        return _problem(f"{run.path} has no {missing} of step {step}.")
    except DAMAGE as error:
        return _problem(f"{journal.path(step, held_out)} is damaged: {summarize(error)}")
    shown.sort(key=lambda view: view["number"])
    found = {"groups": shown, "total": excerpt.kept, "thinned": excerpt.thinned, "sampled": excerpt.sampled}
    if excerpt.skipped:
        found["skipped"] = [prompt._asdict() for prompt in excerpt.skipped]
    return found | {"pictures": thumbnails} if thumbnails else found


def for_file(
    run: Run, overview: Json, *, characters: int, thumbnails: Json | None = None, notable: Sequence[list[Hit]] = ()
) -> Json:
    """Return the groups that matter most, by "train/N" and "eval/N", within about that size.

    The groups of the `notable` episodes come first, and may take half of the room. The first of each of those lists is
    there however large it is. Pictures are added to `thumbnails`, so that a file has each once.
    """
    thumbnails = {} if thumbnails is None else thumbnails
    chosen: Json = {}
    half = characters // 2
    for rank, hit in _taking_turns(notable):
        if (rank == 0 or characters > half) and not holds(chosen, hit):
            step, held_out = hit.entry
            found = of_step(run, step, held_out=held_out, characters=0, embedded=thumbnails, wanted=hit.outline.group)
            characters -= _add(chosen, _key(hit), found, thumbnails)

    places = _by_importance(overview)
    for done, (kind, step) in enumerate(places):
        share = characters // (len(places) - done)
        if done == 0:  # the page opens at this step
            share = max(share, characters // 8)
        found = of_step(run, step, held_out=kind == "eval", characters=share, embedded=thumbnails)
        characters -= _add(chosen, f"{kind}/{step}", found, thumbnails)
        if characters <= 0:
            break
    return chosen


def holds(chosen: Json, hit: Hit) -> bool:
    """Return whether an episode is among the groups that `for_file` chose."""
    return any(group["number"] == hit.outline.group for group in chosen.get(_key(hit), {}).get("groups", []))


def _key(hit: Hit) -> str:
    return f"{'eval' if hit.entry.held_out else 'train'}/{hit.entry.step}"


def _taking_turns(lists: Sequence[list[Hit]]) -> Iterator[tuple[int, Hit]]:
    """Yield the first of each list, then the second of each, and so on, with those ranks."""
    for rank, turn in enumerate(itertools.zip_longest(*lists)):
        yield from ((rank, hit) for hit in turn if hit is not None)


def _add(chosen: Json, key: str, found: Json, thumbnails: Json) -> int:
    """Add a step's groups to those that the file has of it already. Return by how many characters it grew."""
    earlier = {group["number"]: group for group in chosen.get(key, {}).get("groups", [])}
    new = {group["number"]: group for group in found["groups"] if group["number"] not in earlier}
    size = len(json.dumps(found | {"groups": list(new.values())}))
    thumbnails.update(found.pop("pictures", {}))
    chosen[key] = found | {"groups": [group for _, group in sorted((earlier | new).items())]}
    return size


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


def _pictures_of(group: Group) -> list[Picture]:
    """Return each picture of a group once, the prompt's first."""
    pictures = content.pictures_in(group.task.messages) + [placed.picture for placed in group.task.pictures]
    for completion in group.completions:
        pictures += content.pictures_in(completion.messages or []) + [placed.picture for placed in completion.pictures]
    return list(dict.fromkeys(pictures))


def _group(number: int, group: Group) -> Json:
    episodes = zip(episodes_of(group, number), group.completions, strict=True)
    return {
        "number": number,
        "row": group.task.row,
        "used": group.used,
        "prompt": _messages(group.task.messages),
        "episodes": [_episode(episode, completion, group.task) for episode, completion in episodes],
    }


def _episode(episode: Episode, completion: Completion, task: Task) -> Json:
    messages = completion.as_messages(episode.text)
    in_messages = content.pictures_in(task.messages + messages)
    seen = [placed.picture for placed in (*task.pictures, *completion.pictures)]
    from_agent = [picture.key for picture in dict.fromkeys(seen) if picture not in in_messages]
    view = {
        "reward": _finite(episode.reward),
        "rewards": {redact(name): _finite(value) for name, value in episode.rewards.items()},
        "finish": episode.finish,
        "tokens": sum(episode.trained),
        "failure": _bounded(episode.failure or ""),
        "extras": {redact(name): _bounded(value) for name, value in episode.extras.items()},
        "messages": _messages(messages),
    }
    return view | {"pictures": from_agent} if from_agent else view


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
        said = message.get("content") or ""
        pictures = content.pictures_in([message])
        if pictures:
            said = content.text_of(said, content.SHOWN)
        view = {"role": role, "text": _whole(said) if role == "assistant" else _bounded(said), "calls": calls}
        if pictures:
            view["pictures"] = [picture.key for picture in pictures]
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
