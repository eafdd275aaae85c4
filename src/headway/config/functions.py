"""A reference to a user's function that can cross processes without being run."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from headway.errors import InputError, did_you_mean
from headway.utils import fingerprints, pickling, user_files
from headway.utils.text import summarize

_BUILTINS = "headway.rewards.builtins"


@dataclass(frozen=True, slots=True)
class Function:
    """A reference to a function, which `load` turns into the function itself.

    `spec` is `file.py:name`, `module:name`, a built-in's name, or `<name>` for a pickled callable.
    """

    spec: str
    pickled: bytes | None = field(default=None, repr=False)
    code_hash: str = ""  # of a pickled callable's own instructions
    whole_hash: str = ""  # of those, and of all else that was pickled with it
    imports: tuple[str, ...] = ()  # the modules that it imports only when it runs

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Function:
        """Pickle and fingerprint a callable. Raises ValueError if it cannot be pickled."""
        inner = function.func if isinstance(function, functools.partial) else function
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        try:
            pickled = pickling.dumps(function)
        except Exception as error:
            raise ValueError(
                f"{name} cannot be sent to another process ({summarize(error)}). "
                'Create that object inside the function, or put the function in a file and pass "file.py:name"'
            ) from None
        code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
        code_hash = fingerprints.of_bytecode(code) if code else ""
        whole = fingerprints.Fingerprint(function)
        return cls(f"<{name}>", pickled, code_hash, whole.digest, tuple(sorted(whole.imports)))

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2].strip("<>")

    @property
    def file(self) -> Path | None:
        source = self.spec.rpartition(":")[0]
        return Path(source) if source.endswith(".py") else None

    def load(self) -> Callable[..., Any]:
        """Import the function, which runs the user's code. Raises InputError with the cause."""
        if self.pickled is None and self.spec.startswith("<"):
            raise InputError(f'{self.name} was passed from Python, so it is not on disk. Name it as "file.py:name".')
        with self._explaining():
            user_files.watch_imports()
            found = pickling.load_function(self.pickled) if self.pickled is not None else self._import()
        if not callable(found):
            raise InputError(f"{self.spec} is a {type(found).__name__}, not a function.")
        return found  # type: ignore[no-any-return]

    def fingerprint(self, loaded: Callable[..., Any]) -> str:
        """Return a hash of the function itself. The user's files that it imports are hashed apart."""
        if self.pickled is not None or ":" not in self.spec:
            return self.code_hash + self.whole_hash
        source = self.file or getattr(inspect.getmodule(loaded), "__file__", None)
        own = fingerprints.of_source(user_files.read(source)) if source else ""
        return f"{self.name} {own}"

    def format_1_fingerprint(self, loaded: Callable[..., Any]) -> str:
        """Return the hash that a format-1 run folder holds for this function, which leaves out its helpers."""
        if self.pickled is not None or ":" not in self.spec:
            return self.code_hash
        source = self.file or getattr(inspect.getmodule(loaded), "__file__", None)
        return fingerprints.digest(user_files.read(source)) if source else ""

    def import_module(self) -> ModuleType:
        """Run the file or module that holds the function. Raises InputError."""
        with self._explaining():
            user_files.watch_imports()
            if self.file:
                return _import_file(self.file)
            module_name = self.spec.rpartition(":")[0]
            return importlib.import_module(module_name or _BUILTINS)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn anything that the user's code raises while it is imported into an InputError."""
        try:
            yield
        except InputError:
            raise
        except BaseException as error:
            needs_swift = getattr(error, "name", None) == "swift"
            hint = ' For an ms-swift plugin, set dialect = "swift".' if needs_swift else ""
            raise InputError(
                f"{self.spec} could not be imported: {summarize(error)}{self._line(error)}.{hint}"
            ) from None

    def _import(self) -> object:
        source, _, name = self.spec.rpartition(":")
        module = self.import_module()
        try:
            return functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            hint = did_you_mean(name, names) or f" It has: {', '.join(names) or 'no functions'}."
            raise InputError(f'{source} has no "{name}".{hint}') from None

    def _line(self, error: BaseException) -> str:
        """Return " (line N)" for the innermost frame of the error in the function's file, or "" if there is none."""
        line = ""
        trace = error.__traceback__
        while trace is not None:
            if trace.tb_frame.f_code.co_filename == str(self.file):
                line = f" (line {trace.tb_lineno})"
            trace = trace.tb_next
        return line


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Run a file as a module by itself, or as part of its package if it has relative imports."""
    sys.path.insert(0, str(path.parent))
    dots = max((level for level, _ in user_files.imports_in(user_files.read(path))), default=0)
    if not dots:
        return _run(path.stem, path)
    top = path.parents[min(dots, len(path.parents)) - 1]
    while top != top.parent and (top.parent / "__init__.py").is_file():
        top = top.parent
    package = _import_package(top)
    submodules = path.relative_to(top).with_suffix("").parts
    return importlib.import_module(".".join([package, *submodules]))


@functools.cache
def _import_package(folder: Path) -> str:
    """Import a folder as a package, and return its name."""
    sys.path.insert(0, str(folder.parent))
    if str(folder) in getattr(sys.modules.get(folder.name), "__path__", ()):
        return folder.name
    return _run(folder.name.replace(".", "_"), folder / "__init__.py", [str(folder)]).__name__


def _run(name: str, path: Path, folders: list[str] | None = None) -> ModuleType:
    """Run a file as a new module, under another name if `name` is taken. With `folders`, it is a package."""
    if name in sys.modules:
        name = f"{name}_{fingerprints.digest(bytes(path))}"
    bare = folders is not None and not path.is_file()  # a package needs no __init__.py
    loader = None if bare else importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=None if bare else str(path))
    spec.submodule_search_locations = folders
    spec.has_location = not bare
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    if loader:
        loader.exec_module(module)
    return module
