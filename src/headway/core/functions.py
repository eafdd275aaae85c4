"""A reference to a user's function that can cross processes without being run."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from headway.core.errors import InputError, did_you_mean, summarize

_BUILTINS = "headway.rollout.builtins"


@dataclass(frozen=True, slots=True)
class Function:
    """`file.py:name`, `module:name`, a built-in's name, or a pickled callable, whose spec is `<name>`."""

    spec: str
    pickled: bytes | None = field(default=None, repr=False)
    code_hash: str = ""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Function:
        import cloudpickle

        inner = function.func if isinstance(function, functools.partial) else function
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        try:
            pickled = cloudpickle.dumps(function)
        except Exception as error:
            raise ValueError(
                f"{name} cannot be sent to another process ({summarize(error)}). "
                'Create that object inside the function, or put the function in a file and pass "file.py:name"'
            ) from None
        code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
        return cls(f"<{name}>", pickled, _hash(_describe(code).encode()) if code else "")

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
            found = pickle.loads(self.pickled) if self.pickled is not None else self._import()
        if not callable(found):
            raise InputError(f"{self.spec} is a {type(found).__name__}, not a function.")
        return found  # type: ignore[no-any-return]

    def fingerprint(self, loaded: Callable[..., Any]) -> str:
        """Return a hash that changes when the function's code does."""
        if self.pickled is not None or ":" not in self.spec:
            return self.code_hash
        source = self.file or getattr(inspect.getmodule(loaded), "__file__", None)
        return _hash(Path(source).read_bytes()) if source else ""

    def import_module(self) -> ModuleType:
        """Run the file or module that holds the function. Raises InputError."""
        with self._explaining():
            return (
                _import_file(self.file)
                if self.file
                else importlib.import_module(self.spec.rpartition(":")[0] or _BUILTINS)
            )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except BaseException as error:
            hint = ' For an ms-swift plugin, set dialect = "swift".' * (getattr(error, "name", None) == "swift")
            raise InputError(
                f"{self.spec} could not be imported: {summarize(error)}{self._line(error)}.{hint}"
            ) from None

    def _import(self) -> object:
        (source, _, name), module = self.spec.rpartition(":"), self.import_module()
        try:
            return functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            hint = did_you_mean(name, names) or f" It has: {', '.join(names) or 'no functions'}."
            raise InputError(f'{source} has no "{name}".{hint}') from None

    def _line(self, error: BaseException) -> str:
        line, trace = "", error.__traceback__
        while trace is not None:
            if trace.tb_frame.f_code.co_filename == str(self.file):
                line = f" (line {trace.tb_lineno})"
            trace = trace.tb_next
        return line


class _SourceLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Skip cached bytecode, which misses an edit of the same size made within a second."""
        return self.source_to_code(self.get_data(self.path), self.path)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{_hash(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path, loader=(loader := _SourceLoader(name, str(path))))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _describe(code: CodeType) -> str:
    constants = [
        _describe(c) if isinstance(c, CodeType) else repr(sorted(map(repr, c)) if isinstance(c, frozenset) else c)
        for c in code.co_consts
    ]
    return f"{code.co_code.hex()} {code.co_names} {constants}"


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
