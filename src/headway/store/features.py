"""features.json: what the load check found, and which features have crashed it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from headway.store import files

NAME = "features.json"


@dataclass(slots=True)
class FeatureRecord:
    """The contents of features.json. It outlives a crash, so that the next start can avoid the feature at fault."""

    platform: str = ""  # on another device or version of torch, everything gets a new chance
    trying: str | None = None  # the feature that is being checked now
    interruptions: dict[str, int] = field(default_factory=dict)  # how often in a row a run ended while trying each
    crashed: dict[str, str] = field(default_factory=dict)  # how each feature crashed, by name
    features: dict[str, dict[str, Any]] = field(default_factory=dict)  # `on` and `why`, by name


def read(run: Path) -> FeatureRecord:
    """Return the run's record, or an empty one if the file is missing or damaged. The check then tries everything."""
    stored = files.read_json(run / NAME) or {}
    empty = asdict(FeatureRecord())
    tables = [key for key, value in empty.items() if isinstance(value, dict)]
    valid = stored.keys() == empty.keys() and all(isinstance(stored[key], dict) for key in tables)
    return FeatureRecord(**stored) if valid else FeatureRecord()


def write(run: Path, record: FeatureRecord) -> None:
    files.replace_file(run / NAME, files.json_bytes(asdict(record)))
