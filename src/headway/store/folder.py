"""The layout of a run folder, its format version, and what identifies the run in it."""

from __future__ import annotations

import shutil
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from headway.errors import InputError
from headway.store import features, files
from headway.store.final import Final
from headway.store.settings import storable

FORMAT = 2
# Written before the input is accepted.
_BOOKKEEPING = {"lock", "status.json", "logs", "incidents", "cache", features.NAME}
_HARMLESS = {".DS_Store", ".ipynb_checkpoints", "lost+found"}


@dataclass(frozen=True, slots=True)
class RunFolder:
    """The folder that `out` names. Creates and checks it, and reads and writes its run.json and config.toml."""

    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> RunFolder:
        """Return the folder of an existing run. Raises InputError if the path holds none."""
        folder = cls(Path(path).expanduser().absolute())
        if folder.record() is None and not (folder.path / "lock").exists():
            raise InputError(f"{folder.path} is not a headway run. Give the folder that `out` named.")
        return folder

    def record(self) -> dict[str, Any] | None:
        """Return run.json: the format version and the hashes of the inputs. None before a run's first start."""
        path = self.path / "run.json"
        if not path.exists():
            return None
        record = files.read_json(path)
        if record is None or not isinstance(record.get("format"), int):
            raise InputError(f"{path} is damaged or is not headway's. Restore it, or choose another `out`.")
        if record["format"] > FORMAT:
            raise InputError(f"{self.path} has format {record['format']}, from a newer headway. Upgrade to open it.")
        return record

    def settings(self) -> dict[str, Any]:
        """Return the contents of config.toml. Raises InputError if it cannot be read."""
        try:
            return tomllib.loads((self.path / "config.toml").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"The settings of {self.path} cannot be read: {error}. Has the run started?") from None

    def write_settings(self, settings: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        """Write `record` to run.json, and `settings` without their secrets to config.toml."""
        files.replace_file(self.path / "run.json", files.json_bytes({"format": FORMAT, **record}))
        files.replace_file(self.path / "config.toml", tomli_w.dumps(storable(settings)).encode())

    def claim(self) -> None:
        """Make the folder, or refuse one that holds something other than a run."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir() if not files.is_scratch(path)} - _HARMLESS
        except OSError as error:
            raise InputError(f"{self.path} cannot be the run folder: {error.strerror}. Choose another `out`.") from None
        if self.record() is None and names and "lock" not in names:
            raise InputError(f"{self.path} holds files that are not a headway run. Choose a new or empty `out`.")

    def discard_if_unused(self) -> bool:
        """Remove the folder of a run that was refused before it began, and return whether it was one."""
        unused = all(path.name in _BOOKKEEPING or files.is_scratch(path) for path in self.path.iterdir())
        if unused:
            shutil.rmtree(self.path, ignore_errors=True)
        return unused

    def remove_scratch(self) -> None:
        for folder in (self.path, self.path / "checkpoints", self.path / "episodes", *self.path.glob("episodes/*/")):
            files.remove_scratch(folder)

    @property
    def final(self) -> Final:
        return Final(self.path)
