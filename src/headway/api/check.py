"""`headway check`."""

from __future__ import annotations

from typing import Any

from headway.api.running import PathLike, carry_out, search_path
from headway.config.command import Command
from headway.store import inheriting


def check(file: PathLike | None, settings: dict[str, Any], card_gb: float | None, *, verbose: bool = False) -> None:
    """Try a configuration without training. With `card_gb`, only plan memory, for GPUs of that size."""
    config = inheriting.load(file, settings)
    command = Command(name="check", verbose=verbose, config=config, search_path=search_path(file), card_gb=card_gb)
    carry_out(command, quiet=False)
