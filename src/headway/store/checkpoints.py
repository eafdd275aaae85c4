"""checkpoints/step-N/: committed by one rename, and checked against its checksums before use."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headway.store import files

MANIFEST = "checkpoint.json"


class Checkpoints:
    """The checkpoints of one run. To save one, call `begin`, fill the folder that it returns, and call `commit`."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in ascending order."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def begin(self, step: int) -> Path:
        """Return a new scratch folder for a learner to fill.

        It counts only once committed, so a learner that has been replaced can do no harm by still writing to it.
        """
        scratch = files.scratch_name(self.path(step))
        self._folder.mkdir(exist_ok=True)
        scratch.mkdir()
        return scratch

    def commit(self, scratch: Path, step: int, checksums: Mapping[str, int], state: Mapping[str, Any]) -> None:
        """Write the manifest into the scratch folder, and rename that into place as the step's checkpoint."""
        manifest = {"step": step, "files": dict(checksums), "state": dict(state)}
        files.write_durably(scratch / MANIFEST, files.json_bytes(manifest | {"crc": _crc(manifest)}))
        files.replace_folder(scratch, self.path(step))

    def copy_of(self, source: Path, step: int) -> Path | None:
        """Copy another run's checkpoint into a scratch folder. Return None if it is damaged or gone."""
        scratch = self.begin(step)
        with contextlib.suppress(FileNotFoundError):  # its run is still training, and has pruned it
            for name in (MANIFEST, *(files.read_json(source / MANIFEST) or {}).get("files", {})):
                files.copy_durably(source / name, scratch / Path(name).name)
            if not damage(scratch):
                return scratch
        shutil.rmtree(scratch)
        return None

    def prune(self, keep: int, *also: int | None) -> None:
        """Remove all checkpoints except the newest `keep`, and those of the steps in `also`."""
        for step in set(self.steps()[:-keep]) - set(also):
            self._remove(step)

    def _remove(self, step: int) -> None:
        """Remove a checkpoint. Whatever the user has put into it goes to kept-from-step-N."""
        path = self.path(step)
        manifest = files.read_json(path / MANIFEST) or {}
        our_names = {MANIFEST, *manifest.get("files", {})}
        users_files = [entry for entry in path.iterdir() if entry.name not in our_names]
        if users_files:
            kept = files.unused_name(self._folder / f"kept-from-step-{step}")
            kept.mkdir()
            for entry in users_files:
                shutil.move(entry, kept)
        files.remove_folder(path)

    def set_aside(self, step: int) -> Path:
        """Move a checkpoint that must not be used out of the way, without deleting it."""
        return self.path(step).rename(files.unused_name(self._folder / f"unusable-step-{step}"))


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
    """Return the training state that is stored in a checkpoint's manifest."""
    return dict(json.loads((checkpoint / MANIFEST).read_bytes())["state"])


def checksums_of(checkpoint: Path) -> dict[str, int]:
    return dict(json.loads((checkpoint / MANIFEST).read_bytes())["files"])


def _crc(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
