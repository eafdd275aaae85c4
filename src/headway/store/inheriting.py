"""Load a run's settings. A fork takes what it leaves out from its parent."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headway.config import settings as schema
from headway.config.config import Config
from headway.config.settings import Settings
from headway.config.teacher import Teacher
from headway.errors import InputError
from headway.store import fork
from headway.store.folder import RunFolder
from headway.store.settings import restored

_FROM_PYTHON = ("data", "eval", "rewards", "tools", "agent", "gym", "environment", "environments", "algorithm")


def load(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any], name: str = "run") -> Config:
    """Return the file's settings under the overrides, and for a fork over its parent's. Raises InputError.

    A file that names a model is whole, so that removing one from a copy of the parent's file takes effect.
    """
    given = schema.gather(file, overrides, name)
    if not isinstance(given.get("fork"), str):
        return schema.validate(given)
    parent, _ = fork.parse(given["fork"])
    out = Path(given["out"])
    if out.resolve().is_relative_to(parent.resolve()):
        raise InputError(f"A fork leaves {parent} untouched, so it needs a folder of its own. Choose another `out`.")
    if file is not None and "model" in schema.read_file(Path(file)):
        return schema.validate(given)
    origin = fork.origin_of(out)
    resumes = origin and (origin.run == parent or not parent.exists())
    if isinstance(given.get("teacher"), str):
        given["teacher"] = Teacher.table_of(given["teacher"])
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
    if name not in (None, stored["algorithm"]["name"]) or _names_any(given, "kl", "place"):
        _drop(kept, "kl", "place", "estimator")
    if _names_any(given, "eval", "data", "share"):
        _drop(kept, "eval", "data", "share")
    if _names_any(given, "teacher", "model", "url"):
        _drop(kept, "teacher", "model", "url", "device", "key_env")
    if _names_any(given, "eval", "sets") and "sets" in kept.get("eval", {}):
        kept["eval"] = dict(kept["eval"])
        _drop(kept["eval"], "sets", *given["eval"]["sets"] or ())
    if kept.get("shuffle"):  # its default, which a stream would warn of
        del kept["shuffle"]
    if lost := [name for name in _FROM_PYTHON if _was_from_python(kept.get(name))]:
        raise InputError(f"The parent's folder does not hold what came from Python. Give it again: {', '.join(lost)}.")
    return restored(kept)


def _names_any(settings: Settings, table: str, *keys: str) -> bool:
    return isinstance(settings.get(table), dict) and not settings[table].keys().isdisjoint(keys)


def _drop(settings: Settings, table: str, *keys: str) -> None:
    if table in settings:
        settings[table] = {key: value for key, value in settings[table].items() if key not in keys}


def _was_from_python(value: object) -> bool:
    if isinstance(value, dict):
        return any(_was_from_python(inner) for key, inner in value.items() if key != "args")
    if isinstance(value, list):
        return any(map(_was_from_python, value))
    return isinstance(value, str) and value.startswith("<")
