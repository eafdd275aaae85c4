"""The rows of a task of reasoning-gym. This runs in a worker."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

from headway.config.reasoning_gym import GymTask
from headway.errors import InputError, did_you_mean
from headway.utils.text import summarize

_HELD_OUT_ROWS = 100
_ONE_IN = 10  # questions is held out
_HELD_OUT_SEEDS = 2**31  # item i has the seed `seed + i`, so nearby seeds would share items
_MOST_IN_VAIN = 2000  # items in a row, after which a split has no more questions
_BLOCK = 500  # items of one generator, since some make all of theirs at once


def generator_of(task: GymTask, block: int = 0) -> Any:
    """Return one of the task's successive data sets. Raises InputError."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise InputError(f"needs reasoning-gym ({error}). Install it with `pip install reasoning-gym`") from None
    if task.name not in DATASETS:
        raise InputError(f"names no task of reasoning-gym.{did_you_mean(task.name, DATASETS)}")
    known = [field.name for field in dataclasses.fields(DATASETS[task.name][1])]
    if unknown := next((name for name in task.options if name not in known), None):
        raise InputError(f'has no option "{unknown}".{did_you_mean(unknown, known)} It has: {", ".join(known)}')
    seed = task.options.get("seed", 0) + _HELD_OUT_SEEDS * task.held_out + block * _BLOCK
    try:
        return create_dataset(task.name, **task.options | {"seed": seed, "size": _BLOCK})
    except (AssertionError, ValueError, TypeError) as error:
        raise InputError(f"has options that reasoning-gym refuses: {summarize(error)}") from None


def rows(spec: str) -> Iterator[dict[str, Any]]:
    """Yield a split's rows. A hash of the question decides its split, since two seeds may give one question."""
    task = GymTask.parse(spec)
    size = task.options.get("size", _HELD_OUT_ROWS if task.held_out else None)
    for entry in itertools.islice(_entries(task), size):
        yield {
            "prompt": [{"role": "user", "content": entry["question"]}],
            "answer": None if entry["answer"] is None else str(entry["answer"]),
            "task": spec,
            "entry": repr(_literal(entry)),  # not JSON, since some scorers tell a tuple from a list
        }


def _entries(task: GymTask) -> Iterator[dict[str, Any]]:
    seen: set[str] = set()  # a held-out question comes once
    in_vain = 0
    for entry in itertools.chain.from_iterable(generator_of(task, block) for block in itertools.count()):
        question = entry["question"]
        is_held_out = zlib.crc32(question.encode()) % _ONE_IN == 0
        if is_held_out == task.held_out and question not in seen:
            in_vain = 0
            if task.held_out:
                seen.add(question)
            yield entry
        elif (in_vain := in_vain + 1) >= _MOST_IN_VAIN:
            return


def _literal(value: Any) -> Any:
    """Return a value of which `ast.literal_eval` can read the repr."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {_literal(key): _literal(inner) for key, inner in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_literal, value))
    return value if value is None or type(value) in (str, int, float, bool) else str(value)
