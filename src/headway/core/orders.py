"""What a caller can ask a controller to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from headway.core.config import Config


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    command: Literal["train", "eval", "export", "check"]
    config: Config
    search_path: list[str]  # where the user's modules are found
    checkpoint: Path | None = None  # the weights to evaluate or export
    target: Path | None = None  # where to export them
    merge: bool = False
    dtype: str = "float32"
    pinned: Mapping[str, str] = field(default_factory=dict)  # the hub commits that the checkpoint was trained on
    card_gb: float | None = None  # check: only plan memory, for cards of this size
