"""What a caller can ask a controller to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from headway.config.config import Config


@dataclass(frozen=True, slots=True, kw_only=True)
class Command:
    """One request from the CLI or the Python API to a controller: what to do, and with which settings."""

    name: Literal["train", "eval", "export", "check", "replay", "rescore", "chat"]
    config: Config
    search_path: list[str]  # where the user's modules are found
    verbose: bool = False  # whether to show the debug log
    checkpoint: Path | None = None  # the weights to evaluate or export, or for `replay` to make
    step: int = 0  # the step of those weights
    record: Mapping[str, Any] = field(default_factory=dict)  # the run.json of the run that they are from
    given: frozenset[str] = frozenset()  # the settings that the user has laid over that run's
    warnings: Sequence[str] = ()  # about the choice of that step
    target: Path | None = None  # where to export
    merge: bool = False
    dtype: str = "float32"
    card_gb: float | None = None  # check: only plan memory, for GPUs of this size
    details: Any = None  # what only this command reads

    @property
    def pinned(self) -> Mapping[str, str]:
        """The hub commits that the checkpoint was trained on."""
        return dict(self.record.get("revisions", {}))
