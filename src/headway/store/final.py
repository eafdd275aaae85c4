"""final/: the result of a finished run. Replacing it keeps whatever the user has put there."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from headway.store import files

_MARKER = "headway.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+(-of-\d+)?)?\.safetensors(\.index\.json)?")


class Final:
    """The folder that holds a run's final model, and a marker file that says which step it is from."""

    def __init__(self, run: Path) -> None:
        self.path = run / "final"
        self._previous = run / "final.previous"  # exists only while a commit is under way, or after a kill in one

    def step(self) -> int | None:
        """Return the step that it holds, or None if it is missing or its commit did not end."""
        return None if self._previous.exists() else _step_of(self.path)

    def commit(self, scratch: Path, step: int) -> list[str]:
        """Put a new result in place, and return the names of the user's files that were carried over."""
        files.write_durably(scratch / _MARKER, files.json_bytes({"step": step}))
        files.sync(scratch)
        kept = self._carry_over() if self.path.exists() else []
        if self.path.is_symlink():  # what it points to is the user's
            self.path.unlink()
        elif self.path.exists():
            self.path.rename(self._previous)
        scratch.rename(self.path)
        files.sync(self.path.parent)
        return kept + self._carry_over()

    def set_aside(self) -> Path:
        """Rename the folder to final-step-N and return that path. For when its step is about to be trained again."""
        return self.path.rename(files.unused_name(self.path.with_name(f"final-step-{_step_of(self.path)}")))

    def _carry_over(self) -> list[str]:
        """Move the user's files from the previous result into this one. An edited file of ours gets a new name."""
        if not self._previous.exists():
            return []
        kept = []
        step = _step_of(self._previous)
        for old in sorted(self._previous.iterdir()):
            new = self.path / old.name
            if old.name == _MARKER or _WEIGHTS.fullmatch(old.name) or _same_lines(old, new):
                continue
            if new.exists():
                new = files.unused_name(new.with_name(f"{new.name}.step-{step}"))
            shutil.move(old, new)
            kept.append(new.name)
        files.sync(self.path)
        files.remove_folder(self._previous)
        return kept


def _step_of(folder: Path) -> int | None:
    return (files.read_json(folder / _MARKER) or {}).get("step")


def _same_lines(a: Path, b: Path) -> bool:
    """Compare two files whatever the order of their lines, since PEFT writes its lists in any order."""
    if not (a.is_file() and b.is_file() and a.stat().st_size == b.stat().st_size):
        return False
    return _sorted_lines(a) == _sorted_lines(b)


def _sorted_lines(path: Path) -> list[bytes]:
    return sorted(line.rstrip(b",") for line in path.read_bytes().splitlines())
