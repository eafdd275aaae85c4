"""What a user's function takes, and how a plain one is loaded."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from headway.config.functions import Function
from headway.errors import InputError
from headway.utils import user_files
from headway.workers.calls import LoadedFunction, Signature, Spec


def signature_of(function: Callable[..., Any], positional: int = 0) -> Signature:
    """Describe the keywords that a function takes, after this many arguments that are given by position."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return Signature(required=[], accepted=None)
    has_args = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = [p for p in parameters[positional:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p for p in named if p.default is p.empty]
    keywords = [p.name for p in named if p.kind is not p.POSITIONAL_ONLY]
    takes_only_args = has_args and not (positional or has_kwargs or keywords)
    return Signature(
        required=[p.name for p in required],
        accepted=None if has_kwargs else keywords,
        by_position=takes_only_args or any(p.kind is p.POSITIONAL_ONLY for p in required),
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
    )


def accepted_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the offered keyword arguments that the function takes."""
    accepted = signature_of(function).accepted
    return {name: value for name, value in offered.items() if accepted is None or name in accepted}


def with_fingerprints(
    signature: Signature, source: Function, loaded: Callable[..., Any], prefix: str = ""
) -> Signature:
    """Add a function's fingerprints to its signature, and pin the files that it has yet to import."""
    fingerprint = prefix + source.fingerprint(loaded)
    format_1_fingerprint = prefix + source.format_1_fingerprint(loaded)
    user_files.pin_imports(source.imports)
    return replace(signature, fingerprint=fingerprint, format_1_fingerprint=format_1_fingerprint)


@dataclass(frozen=True, slots=True)
class FunctionSpec(Spec):
    """A function that is called as it is: a tool, an agent, an environment's factory, an advantage or a loss."""

    function: Function

    def load(self, name: str) -> LoadedFunction:
        loaded = self.function.load()
        if inspect.isclass(loaded) and not name.startswith(("environment", "gym")):
            raise InputError(f"{name} is a class. Give a function, or an instance that can be called.")
        return LoadedFunction(loaded, with_fingerprints(signature_of(loaded), self.function, loaded))
