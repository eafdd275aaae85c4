"""Enough of ms-swift for its reward plugins to import, so that it need not be installed."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
from types import ModuleType
from typing import Any

_ORMS: dict[str, Any] = {}


class _Orm:
    """Stands in for ms-swift's base class of rewards (outcome reward models)."""

    def __init__(self, args: object = None, **_: object) -> None:
        self.args = args


@functools.cache
def _stand_in(name: str) -> object:
    """Return a stand-in for any name in ms-swift: an empty class if it is capitalised, or else an empty dict.

    A class may be subclassed and a registry filled, which is all that a plugin does at import.
    """
    if name.startswith("__"):
        raise AttributeError(name)
    known = {"orms": _ORMS, "ORM": _Orm, "AsyncORM": _Orm, "get_logger": lambda *_, **__: logging.getLogger("swift")}
    if name in known:
        return known[name]
    return type(name, (), {}) if name[0].isupper() else {}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports `swift`, and any module under it, as a module that has every name."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.split(".")[0] == "swift" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _stand_in


@functools.cache
def registry() -> dict[str, Any]:
    """Return `orms`: ms-swift's own if it is installed, or else the stand-in's."""
    if importlib.util.find_spec("swift") is None:
        sys.meta_path.append(_Importer())
        return _ORMS
    home = "swift.rewards" if importlib.util.find_spec("swift.rewards") else "swift.plugin"
    return importlib.import_module(home).orms  # type: ignore[no-any-return]
