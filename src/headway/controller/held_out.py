"""The held-out prompts: which rows they are, their seeds, and how run.json knows them."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from headway.config.evaluation import HELD_OUT, Eval
from headway.controller.data_edits import DataRecord
from headway.data.loader import PromptLoader, seed_of
from headway.data.renderer import Renderer
from headway.data.rows import HeldOutRule, Rows
from headway.errors import InputError, did_you_mean
from headway.types import Task
from headway.utils.progress import tick
from headway.utils.text import shorten


def read(
    settings: Eval | None, whole: Rows, read_rows: Callable[[Any, str], Rows], earlier: Mapping[str, Any] | None
) -> tuple[Rows, dict[str, Rows], HeldOutRule | None]:
    """Return the rows to train on, the held-out sets by name, and the rule that chose a share of `whole`."""
    if settings is None:
        return whole, {}, None
    rows = whole
    sets: dict[str, Rows] = {}
    rule = None
    if settings.share:
        same_share = earlier and earlier["identity"]["data"].endswith(f" less {settings.share}")
        earlier_rule = DataRecord.of(earlier).held_out if earlier and same_share else None
        rule = earlier_rule or whole.held_out_rule(settings.share)
        rows, sets[HELD_OUT] = whole.split(settings.share, rule)
    elif settings.data is not None:
        sets[HELD_OUT] = read_rows(settings.data, "eval.data")
    for name, data in (settings.sets or {}).items():
        sets[name] = read_rows(data, f"eval.sets.{name}")
    return rows, sets, rule


class HeldOut:
    """The held-out sets, tokenized. Without `eval` there are none."""

    def __init__(self, settings: Eval | None, sets: Mapping[str, Rows], renderer: Renderer) -> None:
        """Raises InputError."""
        self._settings = settings
        self._limit = settings.limit if settings else None
        self.loaders = {name: PromptLoader(rows, renderer, seed=None) for name, rows in sets.items()}
        self.tasks = [
            replace(task, eval_set=name) for name, loader in self.loaders.items() for task in loader.first(self._limit)
        ]
        self._seed_parts = _seed_parts(self.tasks) if settings and not settings.greedy else {}
        if settings and settings.by:
            _require_column(settings.by, self.tasks)

    @property
    def identity(self) -> str | None:
        """What run.json records as `eval.data`."""
        digests = {name: loader.rows.digest for name, loader in self.loaders.items()}
        if not digests:
            return None
        if list(digests) == [HELD_OUT]:
            return f"{digests[HELD_OUT]} up to row {self._limit}"
        named = ", ".join(f"{name}: {digest}" for name, digest in sorted(digests.items()))
        return f"{named} up to row {self._limit}"

    def seeds(self, task: Task, run_seed: int) -> list[int]:
        """Return a seed for each completion of one of the tasks.

        They do not depend on the step, the row's place or the tokenizer, so any two evaluations are paired.
        """
        settings = self._settings
        assert settings
        if settings.greedy:
            return [0]
        return [seed_of(run_seed, *self._seed_parts[task], number) for number in range(settings.samples)]

    def describe(self) -> str:
        text = f"{len(self.tasks)} held out"
        settings = self._settings
        if settings and settings.sets:
            sizes = Counter(task.eval_set for task in self.tasks)
            text += f" ({', '.join(f'{name} {size}' for name, size in sizes.items())})"
        if settings and not settings.greedy:
            text += f", {settings.samples} sampled {'replies' if settings.samples > 1 else 'reply'} each"
        if settings and settings.by:
            text += f", by {settings.by}"
        return text


def _seed_parts(tasks: list[Task]) -> dict[Task, tuple[int, int]]:
    """Return a hash of each task's prompt, and how many earlier rows of its set have that prompt too.

    Rows that differ only in their other columns, as an environment's often do, must not all draw the same replies.
    """
    parts = {}
    copies = Counter[tuple[str | None, int]]()
    for task in tasks:
        written = json.dumps(task.shown, sort_keys=True, default=str).encode()
        content = int.from_bytes(hashlib.blake2b(written, digest_size=8).digest())
        parts[task] = content, copies[task.eval_set, content]
        copies[task.eval_set, content] += 1
        tick()
    return parts


def _require_column(name: str, tasks: list[Task]) -> None:
    columns = list(dict.fromkeys(column for task in tasks for column in task.columns))
    if name not in columns:
        others = f"Beside the prompt they have: {shorten(', '.join(columns), 300)}." if columns else "They have none."
        raise InputError(f'eval.by: the held-out rows have no column "{name}". {others}{did_you_mean(name, columns)}')
