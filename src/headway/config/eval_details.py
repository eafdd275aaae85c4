"""What only the `eval` command reads of a Command."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class EvalDetails:
    """The run that an evaluation is for. In a comparison, the weights may come from somewhere else."""

    run: Path | None = None  # it keeps the result, and its first evaluation is what a judge compares with
    record: Mapping[str, Any] = field(default_factory=dict)  # its run.json, which says what its held-out share is
    own_weights: bool = False  # whether they are that run's, at the command's step
    may_reuse: bool = False  # whether a kept result of the very same evaluation will do
