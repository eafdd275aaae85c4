"""Atomic writes: whenever the process is killed, a file or folder is either complete or absent."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any

from headway.utils.progress import tick

_BLOCK = 32 << 20
_SCRATCH = ".partial"


def scratch_name(path: Path) -> Path:
    """Return an unused name beside the path, which readers ignore and `remove_scratch` clears."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{_SCRATCH}")


def unused_name(path: Path) -> Path:
    """Return the path, or the first of path-2, path-3 and so on that is free."""
    candidate = path
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def write_durably(path: Path, data: bytes) -> int:
    """Write a new file through to the disk, in blocks so that a slow disk shows progress. Return its CRC-32."""
    view = memoryview(data)
    crc = 0
    with path.open("wb") as file:
        for start in range(0, len(view), _BLOCK):
            block = view[start : start + _BLOCK]
            file.write(block)
            file.flush()
            os.fsync(file.fileno())
            crc = zlib.crc32(block, crc)
            tick()
    return crc


def copy_durably(source: Path, path: Path) -> None:
    """Copy a file through to the disk, in blocks so that a slow disk shows progress."""
    with source.open("rb") as old, path.open("wb") as new:
        while block := old.read(_BLOCK):
            new.write(block)
            new.flush()
            os.fsync(new.fileno())
            tick()


def crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
            tick()
    return crc


def replace_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Write a file atomically, and through to the disk if `durable`.

    Its folder must exist. Creating it here would split a run that has been moved between two places.
    """
    scratch = scratch_name(path)
    try:
        if durable:
            write_durably(scratch, data)
        else:
            scratch.write_bytes(data)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def replace_folder(scratch: Path, path: Path) -> None:
    """Rename a filled scratch folder to `path`, and remove any folder that was there."""
    sync(scratch)
    old = scratch_name(path)
    if path.exists():
        path.rename(old)
    scratch.rename(path)
    sync(path.parent)
    _remove(old)


def remove_folder(path: Path) -> None:
    """Remove a folder so that no reader ever sees half of it."""
    _remove(path.rename(scratch_name(path)))


def _remove(folder: Path) -> None:
    if folder.is_symlink():  # what it points to is the user's
        folder.unlink()
        return
    for path in folder.glob("*.safetensors"):  # freeing a large file takes a while
        path.unlink()
        tick()
    shutil.rmtree(folder, ignore_errors=True)


def remove_scratch(folder: Path) -> None:
    """Remove the half-written files and folders that a killed process left in the folder."""
    for path in filter(is_scratch, folder.glob(f".*{_SCRATCH}")):
        if path.is_dir():
            _remove(path)
        elif not path.name.startswith(".status"):  # the keeper may be writing that one now
            path.unlink(missing_ok=True)


def is_scratch(path: Path) -> bool:
    return bool(re.fullmatch(rf"\..+\.[0-9a-f]{{8}}\{_SCRATCH}", path.name))


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the object in a JSON file, or None if it is missing or damaged."""
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
