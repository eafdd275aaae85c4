"""Hashes of the user's code that are the same in every process, and change when its behaviour may."""

from __future__ import annotations

import ast
import copyreg
import dis
import functools
import hashlib
import random
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from headway.utils.pickling import Cached, is_importable

_DEEPEST = 60
_PLAIN = (str, bytes, int, float, complex, bool, type(None), type(...))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def of_source(source: bytes) -> str:
    """Return a hash of a Python file that ignores its comments and layout."""
    try:
        return digest(ast.unparse(ast.parse(source)).encode(errors="backslashreplace"))
    except (SyntaxError, ValueError, RecursionError):
        return digest(source)


def of_bytecode(code: CodeType) -> str:
    """Return a hash of one function's own instructions. Format-1 run folders hold this, so it must not change."""
    return digest(_instructions(code).encode())


class Fingerprint:
    """Hashes a value with all that it holds: for a function, its closure, its defaults and the globals that it uses.

    What can be imported counts only by its name, since its file is hashed apart.
    """

    def __init__(self, value: object) -> None:
        self.imports: set[str] = set()  # the modules that these functions import when they run
        self._open: set[int] = set()  # the ids of the values being hashed, to stop at a cycle
        self._done: dict[int, tuple[object, str]] = {}  # holds each value, so that its id is not used again
        self.digest = self._hash(value)

    def _hash(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return hex(value) if type(value) is int else ascii(value)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return "..."
        self._open.add(id(value))
        if isinstance(value, set | frozenset):
            parts = sorted(map(self._hash, value))
        else:
            parts = [self._hash(part) for part in self._parts(value)]
        self._open.remove(id(value))
        hashed = digest(repr([type(value).__name__, parts]).encode())
        self._done[id(value)] = value, hashed
        return hashed

    def _parts(self, value: Any) -> list[Any]:
        """Return the values that decide how this one behaves."""
        if type(value) in (list, tuple):
            return list(value)
        if isinstance(value, Mapping):  # often filled from a set, whose order differs between processes
            return sorted(f"{self._hash(key)}: {self._hash(inner)}" for key, inner in value.items())
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, FunctionType | Cached | type) and is_importable(value):
            return [value.__module__, getattr(value, "__qualname__", "")]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, Cached | staticmethod | classmethod):
            return [value.__wrapped__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, type):
            return [value.__bases__, {name: x for name, x in vars(value).items() if _is_written(name, x)}]
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # its pickle holds an address
            return [] if value.is_meta or value.is_sparse else [value.detach().cpu().double().numpy()]
        return _state(value)

    def _function(self, function: FunctionType) -> list[Any]:
        names = set[str]()
        package = ""
        for instruction in _all_instructions(function.__code__):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                package = instruction.argval
                self.imports.add(package)
            elif instruction.opname == "IMPORT_FROM":  # it may be a module of the package just named
                self.imports.add(f"{package}.{instruction.argval}")
        used = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        code = function.__code__
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return [_instructions(code), arguments, function.__defaults__, function.__kwdefaults__, used, cells]


def _state(value: Any) -> list[Any]:
    """Return what pickle would keep of an object. One that it cannot keep counts by its type."""
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        return [value.shape, str(value.dtype), digest(value.tobytes())]
    if isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random"):
        return []  # unless it was seeded, its state differs at every start
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return []
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_written(name: str, attribute: object) -> bool:
    """Return whether a class's attribute is its author's, and not a record that Python or a library keeps on it."""
    return isinstance(attribute, FunctionType) or not name.startswith(("__", "_abc_"))


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_instructions(constant)


def _instructions(code: CodeType) -> str:
    constants = [_constant_text(constant) for constant in code.co_consts]
    return f"{code.co_code.hex()} {code.co_names} {constants}"


def _constant_text(constant: object) -> str:
    if isinstance(constant, CodeType):
        return _instructions(constant)
    if isinstance(constant, frozenset):  # its order differs between processes
        return repr(sorted(map(repr, constant)))
    return repr(constant)
