"""The order of the data: a pure function of the seed and a position, so that a resume takes the same prompts."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headway.core.config import Config
from headway.core.errors import GaveUpError, InputError
from headway.core.types import Group, Position, Task
from headway.rollout.data import Rows
from headway.rollout.prompts import Prompter

STRIKES = 4  # failed episodes in a row, with no success in their groups, after which a prompt is set aside


class Feed:
    def __init__(self, rows: Rows, prompter: Prompter, config: Config) -> None:
        self.rows, self._prompter, self._config = rows, prompter, config
        self.first_skipped: int | None = None  # the first row found too long

    def draw(self, position: Position, count: int) -> tuple[list[tuple[int, Task]], Position]:
        """Return the next usable tasks, each with its place in the whole run's order, and the position after them."""
        tasks: list[tuple[int, Task]] = []
        place, passed_over = position.drawn, 0
        while len(tasks) < count:
            epoch, offset = divmod(place, len(self.rows))
            row = int(_order(self._config.seed, epoch, len(self.rows))[offset]) if self._config.shuffle else offset
            task = None if position.strikes.get(str(row), 0) >= STRIKES else self.task(row)
            place, passed_over = place + 1, 0 if task else passed_over + 1
            if task:
                tasks.append((place, task))
            elif passed_over > 2 * len(self.rows):
                if position.strikes:
                    raise GaveUpError("Every prompt has been set aside or is too long. Fix the reward, and resume.")
                raise self.all_too_long()
        return tasks, replace(position, drawn=place)

    def task(self, row: int) -> Task | None:
        task = self._prompter.task(self.rows, row)
        if task is None and self.first_skipped is None:
            self.first_skipped = row
        return task

    def first(self, limit: int | None) -> list[Task]:
        """Return the usable tasks among the first rows, in the data's own order."""
        if tasks := [task for row in range(min(len(self.rows), limit or len(self.rows))) if (task := self.task(row))]:
            return tasks
        raise self.all_too_long()

    def all_too_long(self) -> InputError:
        return InputError(
            f"Every prompt in {self.rows.name} is over the limit of {self._prompter.limit} tokens. "
            'Raise max_prompt_tokens, or set long_prompts = "truncate".'
        )


def strike(position: Position, groups: Sequence[Group]) -> Position:
    """Count wholly failed groups against their prompts. One success clears a prompt's record."""
    strikes = dict(position.strikes)
    for group in groups:
        earlier = strikes.pop(str(group.task.row), 0)
        if group.failed == len(group.scores) and not any(score.remote for score in group.scores):
            strikes[str(group.task.row)] = earlier + group.failed
    return replace(position, strikes=strikes)


def seed_of(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    """numpy keeps this bit stream, unlike its shuffles, the same from one version to the next."""
    return np.argsort(np.random.PCG64(seed_of(seed, epoch)).random_raw(count), kind="stable")
