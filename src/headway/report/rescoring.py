"""The result of `rescore`, as text for a terminal."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from headway.utils.text import shorten

Result = Mapping[str, Any]

_MOST_LINES = 16  # of the table by step
_BAR = 20  # characters
_LONGEST_TEXT = 200


def of_journal(result: Result) -> str:
    """Return what changed, from which step, and what to do about it."""
    paragraphs = [_summary(result)]
    if result["changed"]:
        paragraphs += [_by_step(result["steps"]), "Moved most:\n" + "\n".join(map(_episode, result["moved_most"]))]
    return "\n\n".join(filter(None, [*paragraphs, _failure(result), _advice(result)]))


def of_incident(result: Result) -> str:
    """Return how the input of an incident scores now."""
    count = result["episodes"]
    summary = f"{count - result['failed']} of {count} replies are scored without a failure."
    if result["new_reward"] is not None:
        summary += f" Their mean reward is {_number(result['new_reward'])}."
    return "\n\n".join(filter(None, [summary, _failure(result)]))


def _summary(result: Result) -> str:
    first, last = result["steps"][0]["step"], result["steps"][-1]["step"]
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    episodes, groups = result["episodes"], result["groups"]
    if not result["changed"]:
        lines = [f"No reward changed in the {episodes} episodes of {steps}."]
    else:
        lines = [
            f"The reward changed in {result['changed']} of {episodes} episodes of {steps}, "
            f"first at step {result['first_changed_step']}. "
            f"Its mean went from {_number(result['old_reward'])} to {_number(result['new_reward'])}."
        ]
    if result["reranked_groups"]:
        lines.append(
            f"The ranking changed in {result['reranked_groups']} of {groups} groups, "
            f"first at step {result['first_reranked_step']}. "
            f"In {result['reversed_groups']} of them, a reply now beats one that it lost to."
        )
    elif result["changed"]:
        lines.append("No group's ranking changed.")
    if result["kept"]:
        lines.append(f"Kept from the journal, and not run again: {', '.join(result['kept'])}.")
    return "\n".join(lines)


def _by_step(steps: Sequence[Result]) -> str:
    """Return a table in which neighbouring steps share a line, if there are many."""
    size = math.ceil(len(steps) / _MOST_LINES)
    lines = [f"{'steps':>11} {'old reward':>11} {'new reward':>11} {'reranked':>9} {'changed':>8}"]
    for start in range(0, len(steps), size):
        part = steps[start : start + size]
        label = str(part[0]["step"]) if len(part) == 1 else f"{part[0]['step']}-{part[-1]['step']}"
        old, new = (_number(_mean(part, name)) for name in ("old_reward", "new_reward"))
        reranked = sum(line["reranked_groups"] for line in part) / sum(line["groups"] for line in part)
        changed = sum(line["changed"] for line in part) / sum(line["episodes"] for line in part)
        bar = "#" * math.ceil(changed * _BAR)
        lines.append(f"{label:>11} {old:>11} {new:>11} {_percent(reranked):>9} {_percent(changed):>8} {bar}".rstrip())
    return "\n".join(lines)


def _episode(episode: Result) -> str:
    moved = f"{_number(episode['old_reward'])} -> {_number(episode['new_reward'])}"
    return (
        f"  step {episode['step']}, group {episode['group']}, row {episode['row']}: {moved}\n"
        f"    prompt  {_one_line(episode['prompt'])}\n"
        f"    reply   {_one_line(episode['text'])}"
    )


def _failure(result: Result) -> str:
    first = result["first_failure"]
    if not first:
        return ""
    return (
        f"{result['failed']} of the episodes failed. The first, on row {first['row']} at step {first['step']}: "
        f"{_one_line(first['failure'])}\nTo debug it:\n  {result['debug_command']}"
    )


def _advice(result: Result) -> str:
    if not result["fork_command"]:
        return ""
    first, rise = result["first_changed_step"], result["rising_from_step"]
    if rise is None:
        why = "The share of changed episodes shows no clear rise. To train again from before the first change:"
    else:
        why = f"The share of changed episodes grows from step {rise}. To train again from before that:"
    lines = [why, f"  {result['fork_command']}"]
    if rise is not None and first < rise:
        lines.append(f"To keep no step that had a changed reward, fork at step {first - 1} instead.")
    return "\n".join(lines)


def _mean(steps: Sequence[Result], name: str) -> float | None:
    scored = [line for line in steps if line[name] is not None]
    if not scored:
        return None
    return float(sum(line[name] * line["episodes"] for line in scored) / sum(line["episodes"] for line in scored))


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}" if abs(value) >= 10 else f"{value:.4g}"


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _one_line(text: str) -> str:
    return shorten(text, _LONGEST_TEXT).replace("\n", "\\n")
