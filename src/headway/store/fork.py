"""fork.json: where a run was forked from."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from headway.store import files

NAME = "fork.json"


@dataclass(frozen=True, slots=True)
class Origin:
    """The parent run, and the step that the fork begins with. It has enough to resume without the parent."""

    run: Path
    step: int
    which: str = ""  # how the user named it: a number, "best" or "last"
    line: dict[str, Any] = field(default_factory=dict)  # the parent's metrics of that step, by which it is recognised
    settings: dict[str, Any] = field(default_factory=dict)  # its config.toml at the time


def origin_of(folder: Path) -> Origin | None:
    """Return None for a run that is no fork."""
    stored = files.read_json(folder / NAME) or {}
    if not (isinstance(stored.get("run"), str) and type(stored.get("step")) is int):
        return None
    return Origin(
        Path(stored["run"]), stored["step"], stored.get("which", ""), stored.get("line", {}), stored.get("settings", {})
    )


def write(folder: Path, origin: Origin) -> None:
    files.replace_file(folder / NAME, files.json_bytes(asdict(origin) | {"run": str(origin.run)}))


def parse(fork: str) -> tuple[Path, str]:
    """Return the run and the step that the setting `fork` names. With no "@", that is its last."""
    run, at, which = fork.rpartition("@")
    if not at or "/" in which or Path(fork).is_dir():
        return Path(fork), "last"
    return Path(run), which.removeprefix("step-")
