"""headway.json in an export: which weights it holds, what they descend from, and how they were prompted."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from headway.config.chat import PROMPTING
from headway.config.command import Command
from headway.config.settings import Settings
from headway.model_ref import ModelRef
from headway.store import files
from headway.store.checkpoints import MANIFEST
from headway.store.folder import RunFolder

NAME = "headway.json"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.A)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/\w+/?$")


def read(folder: Path) -> dict[str, Any]:
    return files.read_json(folder / NAME) or {}


def fingerprint(command: Command) -> str:
    """Return what tells this command's export from any other."""
    assert command.checkpoint
    checksums = (files.read_json(command.checkpoint / MANIFEST) or {}).get("files")
    return hashlib.sha256(repr([checksums, command.step, command.merge, command.dtype]).encode()).hexdigest()[:16]


def is_done(command: Command) -> bool:
    """Return whether the command's target already holds this very export."""
    assert command.target
    return read(command.target).get("fingerprint") == fingerprint(command)


def prompting_of(model: ModelRef) -> Settings:
    """Return how an exported model was prompted, or nothing for another model. It may bring no other setting."""
    for path in model.existing_files([NAME]):
        settings = read(path.parent).get("prompting")
        if isinstance(settings, dict):
            return {name: value for name, value in settings.items() if name in PROMPTING}
    return {}


def hub_ancestor(model: str) -> str | None:
    """Follow a model through runs, adapters and exports to the hub model that it descends from, if that is known."""
    seen = set()
    name: str | None = model
    while name and name not in seen:
        seen.add(name)
        if not (os.path.isabs(name) or os.path.isdir(name)):
            return name if HUB_NAME.fullmatch(name) else None
        name = _parent_of(Path(name).absolute())
    return None


def _parent_of(folder: Path) -> str | None:
    if cached := _IN_HUB_CACHE.search(str(folder)):
        return cached[1].replace("--", "/")
    run = folder.parent if folder.name == "final" else folder
    adapter = files.read_json(folder / "adapter_config.json") or {}
    parent = read(folder).get("base_model") or adapter.get("base_model_name_or_path")
    if not parent and (run / "run.json").is_file() and (run / "config.toml").is_file():
        parent = RunFolder(run).settings().get("model")
    return parent if isinstance(parent, str) else None
