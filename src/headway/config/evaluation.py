"""The settings of evaluation."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import Field, model_validator

from headway.config.data import Data
from headway.config.schema import Count, Table


class Eval(Table):
    """Greedy evaluation on held-out prompts: before step 1, every so often, and at the end."""

    data: Data | None = None
    """Rows like those of `data`."""
    share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Instead: hold out this share of the prompts in `data`."""
    every: Count = 10
    """Steps between evaluations."""
    limit: Count | None = None
    """Use only this many first rows."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.data is None) == (self.share is None):
            raise ValueError("give exactly one of data and share")
        return self
