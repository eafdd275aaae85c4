"""A run's episodes as one Arrow table, for `Run.table`. docs/rescore.md describes the columns."""

from __future__ import annotations

import contextlib
import json
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from headway import content
from headway.data.run_data import MissingDataError, RunData
from headway.episode import episodes_of
from headway.errors import InputError
from headway.store import journal_columns
from headway.store.folder import RunFolder
from headway.store.stored_steps import StoredStep, StoredSteps, spans
from headway.types import Group
from headway.utils.text import known_secrets

_TYPES = {
    "step": pa.int64(),
    "group": pa.int64(),
    "row": pa.int64(),
    "set": pa.string(),
    "prompt": pa.string(),
    "text": pa.string(),
    "reward": pa.float64(),
    "failure": pa.string(),
    "finish": pa.string(),
    "length": pa.int64(),
    "turns": pa.int64(),
    "reasoning_content": pa.string(),
    "answer_content": pa.string(),
    "messages": pa.string(),
    "pictures": pa.list_(pa.string()),
    "version": pa.int64(),
    "used": pa.bool_(),
    "thinned": pa.bool_(),
}
_PREFIXES = ("rewards/", "extras/", "data/")


def read(
    folder: RunFolder, steps: int | Iterable[int] | None, *, held_out: bool, data: Any
) -> tuple[pa.Table, list[str]]:
    """Return the table, and a warning for each thing that it lacks. Raises InputError."""
    journal = StoredSteps(folder.path, _chosen(steps), held_out=held_out)
    records: list[dict[str, Any]] = []
    without_columns: list[int] = []
    why = ""
    run_data: RunData | None = None
    for step in journal.steps:
        stored = journal.read(step, shown=True)
        if stored is None:
            continue
        if not stored.has_columns:
            run_data = run_data or RunData(
                folder.path, folder.settings(), folder.record() or {}, data, held_out=held_out
            )
            try:
                stored = _with_columns(stored, run_data)
            except MissingDataError as error:
                if data is not None:
                    raise InputError(str(error)) from None
                without_columns.append(step)
                why = str(error)
        for number, group in stored.groups.items():
            records += _records(stored, number, group, journal.pictures.folder)

    warnings = journal.gaps()
    if without_columns:
        warnings.append(
            f"The table lacks the data's own columns at {spans(without_columns)}, since headway 0.1.0 did not journal "
            f"them and the data is not at hand. {why} Say where it is with data=."
        )
    if data is not None and run_data is None:
        warnings.append("data has no effect, because the journal has the rows' columns.")
    return _table(records), warnings


def _chosen(steps: int | Iterable[int] | None) -> range | set[Any] | None:
    if steps is None or isinstance(steps, range):
        return steps
    chosen = list(steps) if isinstance(steps, Iterable) else [steps]
    if not all(isinstance(step, numbers.Integral) and not isinstance(step, bool) for step in chosen):
        raise InputError(f"steps should be a step or several, such as 3 or range(10, 20), not {steps!r}.")
    return set(chosen)


def _with_columns(stored: StoredStep, run_data: RunData) -> StoredStep:
    """Return a step of format 1 with its rows' columns, as the journal would keep them now."""
    groups = {}
    for number, group in stored.groups.items():
        columns, _ = journal_columns.storable(run_data.restore(group.task).columns, known_secrets())
        groups[number] = replace(group, task=replace(group.task, columns=columns))
    return replace(stored, groups=groups)


def _records(stored: StoredStep, number: int, group: Group, pictures: Path) -> Iterator[dict[str, Any]]:
    """Yield the table's row for each of a group's episodes."""

    def with_paths(value: Any) -> Any:
        return content.replacing_pictures(value, lambda picture: str(pictures / picture.key))

    task = group.task
    prompt = task.prompt if isinstance(task.prompt, str) else _json(with_paths(task.prompt))
    columns = {_free_name(name): with_paths(value) for name, value in task.columns.items()}
    for episode, completion in zip(episodes_of(group, number), group.completions, strict=True):
        yield {
            "step": stored.step,
            "group": number,
            "row": task.row,
            "set": task.eval_set,
            "prompt": prompt,
            "text": episode.text,
            "reward": episode.reward,
            "failure": episode.failure,
            "finish": episode.finish,
            "length": int(completion.sampled.sum()),
            "turns": len(completion.turns),
            "reasoning_content": episode.thought,
            "answer_content": episode.answer,
            "messages": None if completion.messages is None else _json(with_paths(completion.messages)),
            "pictures": with_paths([placed.picture for placed in (*task.pictures, *completion.pictures)]),
            "version": group.version,
            "used": group.used,
            "thinned": stored.thinned,
            **{f"rewards/{name}": value for name, value in episode.rewards.items()},
            **{f"extras/{name}": value for name, value in episode.extras.items()},
            **columns,
        }


def _free_name(column: str) -> str:
    """Return the name that a column of the data has in the table."""
    return f"data/{column}" if column in _TYPES or column.startswith(_PREFIXES) else column


def _table(records: list[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    types = _TYPES | {name: pa.float64() for name in names if name.startswith("rewards/")}
    arrays = {}
    for name in types | names:
        values = [record.get(name) for record in records]
        arrays[name] = pa.array(values, types[name]) if name in types else _inferred(values)
    return pa.table(arrays)


def _inferred(values: list[Any]) -> pa.Array:
    """Return the values in their common type, or else each as JSON."""
    if not _mixes_kinds(values):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    return pa.array([None if value is None else _json(value) for value in values], pa.string())


def _mixes_kinds(values: list[Any]) -> bool:
    """Return whether values differ in kind at any depth. Arrow would make numbers of flags, and lists of strings."""
    present = [value for value in values if value is not None]
    kinds = {float if type(value) is int else type(value) for value in present}
    if kinds == {list}:
        return _mixes_kinds([inner for value in present for inner in value])
    if kinds == {dict}:
        fields: dict[str, list[Any]] = {}
        for value in present:
            for key, inner in value.items():
                fields.setdefault(key, []).append(inner)
        return any(map(_mixes_kinds, fields.values()))
    return len(kinds) > 1


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()  # half a surrogate pair
