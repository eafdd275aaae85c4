"""The held-out prompts: which rows they are, and how run.json knows them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from headway.config.evaluation import Eval
from headway.controller.data_edits import DataRecord
from headway.data.loader import PromptLoader
from headway.data.renderer import Renderer
from headway.data.rows import HeldOutRule, Rows


def read(
    settings: Eval | None, whole: Rows, read_rows: Callable[[Any, str], Rows], earlier: Mapping[str, Any] | None
) -> tuple[Rows, dict[str, Rows], HeldOutRule | None]:
    """Return the rows to train on, the held-out sets by name, and the rule that chose a share of `whole`."""
    if settings is None:
        return whole, {}, None
    if not settings.share:
        return whole, {"": read_rows(settings.data, "eval.data")}, None
    same_share = earlier and earlier["identity"]["data"].endswith(f" less {settings.share}")
    earlier_rule = DataRecord.of(earlier).held_out if earlier and same_share else None
    rule = earlier_rule or whole.held_out_rule(settings.share)
    rows, held_out = whole.split(settings.share, rule)
    return rows, {"": held_out}, rule


class HeldOut:
    """The held-out sets, tokenized. Without `eval` there are none."""

    def __init__(self, settings: Eval | None, sets: Mapping[str, Rows], renderer: Renderer) -> None:
        self._limit = settings.limit if settings else None
        self.loaders = {name: PromptLoader(rows, renderer, seed=None) for name, rows in sets.items()}
        self.tasks = [task for loader in self.loaders.values() for task in loader.first(self._limit)]

    @property
    def identity(self) -> str | None:
        """What run.json records as `eval.data`."""
        return f"{self.loaders[''].rows.digest} up to row {self._limit}" if self.loaders else None

    def describe(self) -> str:
        return f"{len(self.tasks)} held out"
