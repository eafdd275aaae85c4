"""Keep a process on the version of the user's source files that its run began with.

The first process to import a file pins its bytes. The controller hands those to every other process, which imports
them in place of what is on disk by then.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import linecache
import os
import site
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType

Files = Mapping[str, bytes]  # by absolute path

_LIBRARIES = ("headway", "torch", "transformers")  # not the user's code, even when installed from a checkout
_get_cached_code = importlib.machinery.SourceFileLoader.get_code
_pinned: dict[str, bytes] = {}
_unreported: dict[str, bytes] = {}
_followed: set[str] = set()  # the files whose imports are pinned too
_written_before = float("inf")  # a newer file is the run's own output, such as a model's program that a reward tests


def watch_imports() -> None:
    """From now on, pin each of the user's files that this process imports."""
    _library_folders()  # found first, since finding them imports modules
    importlib.machinery.SourceFileLoader.get_code = _get_code  # type: ignore[method-assign,assignment]


def pin(files: Files) -> None:
    """From now on, import these bytes for these paths."""
    for path, source in files.items():
        _pinned[path] = source
        with contextlib.suppress(SyntaxError, ValueError):  # so that a stack quotes the lines that ran
            lines = importlib.util.decode_source(source).splitlines(keepends=True)
            linecache.cache[path] = (len(source), None, lines, path)


def ignore_files_after(moment: float) -> None:
    """Pin no more files that were written after this wall-clock time."""
    global _written_before
    _written_before = moment


def newly_pinned() -> Files:
    """Return the files that this process has read from disk since the last call."""
    files = dict(_unreported)
    _unreported.clear()
    return files


def read(path: str | os.PathLike[str]) -> bytes:
    """Return a file's pinned bytes, and pin it first if need be."""
    path = os.path.abspath(path)
    if path not in _pinned:
        _unreported[path] = Path(path).read_bytes()
        pin({path: _unreported[path]})
    return _pinned[path]


def pin_imports(modules: Iterable[str] = ()) -> None:
    """Pin these modules, and all that pinned files name in an import. One inside a function has not run yet."""
    pending = [*_pinned, *(path for name in modules for path in _files_of(name, None))]
    while pending:
        path = pending.pop()
        if path in _followed:
            continue
        _followed.add(path)
        for level, name in imports_in(read(path)):
            folders = Path(path).parents
            if level == 0:
                pending += _files_of(name, None)
            elif level <= len(folders):  # a relative import
                pending += _files_of(name, [str(folders[level - 1])])


def imports_in(source: bytes) -> Iterator[tuple[int, str]]:
    """Yield the number of leading dots and the dotted name of everything that the source imports."""
    with contextlib.suppress(SyntaxError, ValueError):  # the import itself reports that
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def edited(files: Files) -> list[str]:
    """Return the paths that no longer hold these bytes."""

    def differs(path: str) -> bool:
        try:
            return Path(path).read_bytes() != files[path]
        except OSError:
            return True

    return list(filter(differs, files))


def is_users(path: str) -> bool:
    """Return whether a path is neither Python's own nor that of an installed package."""
    if path.startswith(_library_folders()):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _get_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
    """Compile one of the user's files from its pinned bytes, and load any other file as usual.

    Cached bytecode is never used for the user's files. It misses an edit of the same size made within a second.
    """
    path = os.path.abspath(loader.path)
    if path in _pinned or (is_users(path) and _imported_by_user() and os.path.getmtime(path) < _written_before):
        return loader.source_to_code(read(path), loader.path)
    return _get_cached_code(loader, name)


def _imported_by_user() -> bool:
    """Return whether the import under way comes from the user's code or headway's.

    Some libraries write modules to a temporary folder and import them. Those are not the user's.
    """
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or str(frame.f_globals.get("__name__")).startswith("importlib")):
        frame = frame.f_back
    if frame is None:
        return False
    return str(frame.f_globals.get("__name__")).startswith("headway.") or is_users(frame.f_code.co_filename)


def _files_of(name: str, folders: list[str] | None) -> Iterator[str]:
    """Yield the user's files that importing this name would run, without running any."""
    for part in name.split("."):
        try:
            if folders is None:
                spec = importlib.util.find_spec(part)
            else:
                spec = importlib.machinery.PathFinder.find_spec(part, folders)
        except (ImportError, ValueError):
            return
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py") and is_users(spec.origin) and os.path.isfile(spec.origin):
            yield os.path.abspath(spec.origin)
        folders = list(spec.submodule_search_locations or ())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    for name in _LIBRARIES:
        if spec := importlib.util.find_spec(name):
            folders += spec.submodule_search_locations or ()
    return tuple(os.path.join(folder, "") for folder in (*folders, site.getusersitepackages()))
