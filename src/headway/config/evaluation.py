"""The settings of evaluation."""

from __future__ import annotations

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from headway.config.data import Data
from headway.config.schema import Count, NonNegative, Table, Text, not_a_flag
from headway.config.tables import Sampling

HELD_OUT = "held_out"  # the name of the set that `data` or `share` gives
SOURCES = ("data", "share", "sets")  # the keys that say which rows are evaluated
_SET_NAME = re.compile(r"\w[\w-]{0,39}")  # it becomes part of a metric's name


class Eval(Table):
    """Evaluation on held-out prompts: before step 1, every so often, and at the end. By default it is greedy."""

    data: Data | None = None
    """Rows like those of `data`."""
    share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Instead: hold out this share of the prompts in `data`."""
    sets: dict[str, Data] | None = None
    """Sets of rows by name, each with its own metrics. They may stand alone, or beside `eval.data` or `eval.share`."""
    every: Count = 10
    """Steps between evaluations."""
    limit: Count | None = None
    """Use only this many first rows of each set."""
    samples: Count = 1
    """Replies to each prompt. Several give pass@k."""
    temperature: NonNegative | None = None
    """0 is greedy. Default: 0 for one sample, and `sampling.temperature` for several."""
    by: Text | None = None
    """A column, such as a level of difficulty, by whose values the results are broken down."""
    solved_at: Annotated[float, BeforeValidator(not_a_flag)] | None = None
    """The reward from which a reply counts as solving its prompt. Default: 1."""

    @field_validator("sets", mode="before")
    @classmethod
    def _check_names(cls, sets: Any) -> Any:
        if sets is None:
            return None
        if not isinstance(sets, dict) or not sets:
            raise ValueError('give each set a name, as in { easy = "easy.jsonl" } or --eval.sets.easy easy.jsonl')
        for name in sets:
            if not (isinstance(name, str) and _SET_NAME.fullmatch(name)):
                raise ValueError(f'{str(name)[:60]!r} cannot name a set. Use up to 40 letters, digits, "_" and "-"')
        return sets

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_own_set = self.data is not None or self.share is not None
        if self.data is not None and self.share is not None:
            raise ValueError("give exactly one of data and share")
        if not (has_own_set or self.sets):
            raise ValueError("say which rows to evaluate: give data, share or sets")
        if has_own_set and HELD_OUT in (self.sets or {}):
            raise ValueError(f'"{HELD_OUT}" is the set that data or share gives. Rename the one in sets')
        if self.temperature == 0 and self.samples > 1:
            raise ValueError(
                f"at temperature 0 all {self.samples} samples would be the same reply. "
                "Raise eval.temperature, or set eval.samples = 1"
            )
        return self

    @property
    def greedy(self) -> bool:
        return self.samples == 1 and not self.temperature

    def sampling(self, in_training: Sampling) -> Sampling | None:
        """Return how the replies are drawn, or None if they are greedy."""
        if self.greedy:
            return None
        return in_training.model_copy(update={"temperature": self.temperature or in_training.temperature})
