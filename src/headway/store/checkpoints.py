"""checkpoints/step-N/: committed by one rename, and checked against its checksums before use."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headway.core.errors import InputError
from headway.store import files, metrics

MANIFEST = "checkpoint.json"


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / "checkpoints"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def begin(self, step: int) -> Path:
        """Return a new folder for a learner to fill. It counts only once committed, so a replaced one cannot harm."""
        scratch = files.scratch_name(self.path(step))
        scratch.mkdir(parents=True)
        return scratch

    def commit(self, scratch: Path, step: int, checksums: Mapping[str, int], state: Mapping[str, Any]) -> None:
        manifest = {"step": step, "files": dict(checksums), "state": dict(state)}
        files.write_durably(scratch / MANIFEST, files.json_bytes(manifest | {"crc": _crc(manifest)}))
        files.replace_folder(scratch, self.path(step))

    def prune(self, keep: int, best: int | None) -> None:
        for step in set(self.steps()[:-keep]) - {best}:
            files.remove_folder(self.path(step))

    def set_aside(self, step: int) -> Path:
        """Move a checkpoint that must not be used out of the way, without deleting it."""
        aside = self._folder / f"unusable-step-{step}"
        files.replace_folder(self.path(step), aside)
        return aside

    def choose(self, which: int | str) -> Path:
        """Return the checkpoint that a user means by "last", "best" or a step."""
        steps = self.steps()
        if not steps:
            raise InputError(f"{self._run} has no checkpoint yet.")
        if which == "best":
            lines = [line for line in metrics.read(self._run) if line["step"] in steps]
            scored = [(merit, line["step"]) for line in lines if (merit := metrics.merit(line)) is not None]
            if not scored:
                raise InputError(f'No checkpoint of {self._run} was evaluated, so none is the best. Use "last".')
            return self.path(max(scored)[1])
        step = str(steps[-1] if which == "last" else which).removeprefix("step-")
        if step not in map(str, steps):
            raise InputError(f'{self._run} has no checkpoint "{which}". Choose "last", "best" or one of {steps}.')
        return self.path(int(step))


def damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint, or None if every byte is as it was written."""
    manifest = files.read_json(checkpoint / MANIFEST)
    if manifest is None or manifest.pop("crc", None) != _crc(manifest):
        return f"{MANIFEST} is missing or damaged"
    for name, crc in manifest["files"].items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if files.crc_of(checkpoint / name) != crc:
            return f"{name} does not match its checksum"
    return None


def state_of(checkpoint: Path) -> dict[str, Any]:
    return dict(json.loads((checkpoint / MANIFEST).read_bytes())["state"])


def _crc(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
