"""features.json: what the load check found, and which features have crashed it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from headway.store import files

NAME = "features.json"


@dataclass(slots=True)
class FeatureRecord:
    platform: str = ""  # on another device or version of torch, everything gets a new chance
    trying: str | None = None
    interruptions: dict[str, int] = field(default_factory=dict)  # how often in a row a run ended while trying each
    crashed: dict[str, str] = field(default_factory=dict)  # how, by name
    features: dict[str, dict[str, Any]] = field(default_factory=dict)  # `on` and `why`, by name


def read(run: Path) -> FeatureRecord:
    """A missing or damaged file says nothing. The check then simply tries everything."""
    stored, empty = files.read_json(run / NAME) or {}, asdict(FeatureRecord())
    tables = [key for key, value in empty.items() if isinstance(value, dict)]
    sound = stored.keys() == empty.keys() and all(isinstance(stored[key], dict) for key in tables)
    return FeatureRecord(**stored) if sound else FeatureRecord()


def write(run: Path, record: FeatureRecord) -> None:
    files.replace_file(run / NAME, files.json_bytes(asdict(record)))
