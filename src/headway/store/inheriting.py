"""Load a run's settings. A fork that names no model takes what it leaves out from its parent."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headway.config import settings as schema
from headway.config.config import Config
from headway.config.evaluation import SOURCES
from headway.config.settings import Settings
from headway.errors import InputError
from headway.store import fork
from headway.store.folder import RunFolder
from headway.store.settings import restored

_FROM_PYTHON = ("data", "eval", "rewards", "tools", "agent", "environment", "environments", "algorithm")


def load(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any], name: str = "run") -> Config:
    """Return the file's settings under the overrides, and for a fork over its parent's. Raises InputError.

    Settings that name a model are whole, so that removing one from a copy of the parent's file takes effect.
    """
    given = schema.gather(file, overrides, name)
    if not isinstance(given.get("fork"), str):
        return schema.validate(given)
    parent, _ = fork.parse(given["fork"])
    out = Path(given["out"])
    if out.resolve().is_relative_to(parent.resolve()):
        raise InputError(f"A fork leaves {parent} untouched, so it needs a folder of its own. Choose another `out`.")
    if "model" in given:
        return schema.validate(given)
    origin = fork.origin_of(out)
    resumes = origin and (origin.run == parent or not parent.exists())
    stored = origin.settings if origin and resumes else RunFolder.existing(parent).settings()
    return schema.validate(schema.overlay(_inherited(stored, given), given))


def _inherited(stored: Settings, given: Settings) -> Settings:
    """Return the parent's settings, less those that are replaced and the defaults that followed from those."""
    replaced = {name for name, value in given.items() if name == "data" or not isinstance(value, dict)}
    kept = {name: value for name, value in stored.items() if name not in replaced}
    algorithm = given.get("algorithm", {})
    name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
    if name == stored["algorithm"]["name"]:
        kept["algorithm"] = stored["algorithm"]
    elif name:
        kept.pop("algorithm", None)
    if "kl" in kept and (name not in (None, stored["algorithm"]["name"]) or "place" in given.get("kl", {})):
        kept["kl"] = {key: value for key, value in kept["kl"].items() if key not in ("place", "estimator")}
    held_out = set(SOURCES)
    if "eval" in kept and held_out & set(given.get("eval", {})):
        kept["eval"] = {key: value for key, value in kept["eval"].items() if key not in held_out}
    if lost := [name for name in _FROM_PYTHON if _was_from_python(kept.get(name))]:
        raise InputError(
            f"The parent's {' and '.join(lost)} came from Python, so its folder does not hold that. Give it again."
        )
    return restored(kept)


def _was_from_python(value: object) -> bool:
    if isinstance(value, dict):
        return any(_was_from_python(inner) for key, inner in value.items() if key != "args")
    if isinstance(value, list):
        return any(map(_was_from_python, value))
    return isinstance(value, str) and value.startswith("<")
