"""Send what a script or a notebook defines to another process. cloudpickle does most of it."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

Cached = type(functools.cache(print))
_origins: dict[int, tuple[bytes, int]] = {}  # by id: the pickle that a definition came in, and its place there


def dumps(value: object) -> bytes:
    """Return a pickle of the value, followed by one of the functions and classes that had to be copied into it."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    pickler.dump(list(pickler.copied))
    return buffer.getvalue()


def load_function(pickled: bytes) -> Any:
    """Open what `dumps` made, such that a process pool can be given the functions and classes in it."""
    return _load(pickled)[0]


def is_importable(definition: Any) -> bool:
    """Return whether another process can find this function or class by its name."""
    module = getattr(definition, "__module__", None)
    if module is None or module == "__main__":
        return False
    if any(f"{module}.".startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value()):
        return False
    found: Any = sys.modules.get(module)
    for name in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is definition


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that lists, in `copied`, the functions and classes that it sends by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.copied: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Cached) and not is_importable(value):  # cloudpickle would send only its name
            reduced = _cached, (value.__wrapped__, value.cache_parameters())
        else:
            reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, FunctionType | Cached | type):
            self.copied.append(value)
        return reduced


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


@functools.cache
def _load(pickled: bytes) -> tuple[Any, list[object]]:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    value = unpickler.load()
    copied = unpickler.load()
    _origins.update({id(definition): (pickled, place) for place, definition in enumerate(copied)})
    ForkingPickler.reducer_override = _by_origin  # type: ignore[method-assign]
    return value, copied


def _by_origin(pickler: object, value: object) -> Any:
    """Have multiprocessing send a copied definition as the pickle that it came in.

    By itself it sends a function by its name in the script, and no script runs in our workers.
    """
    if id(value) in _origins:
        return _definition, _origins[id(value)]
    return NotImplemented


def _definition(pickled: bytes, place: int) -> object:
    _, copied = _load(pickled)
    return copied[place]
