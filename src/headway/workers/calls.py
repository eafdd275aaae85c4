"""What passes between the controller and a user-code worker. Only plain data comes back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headway.types import Failure

LARGEST_REWARD = 3e38  # anything larger is infinite in float32


@dataclass(frozen=True, slots=True, kw_only=True)
class Signature:
    """What a user's function takes, and which code it is."""

    required: list[str]
    accepted: list[str] | None  # None if it takes any keyword
    by_position: bool = False  # whether it needs an argument that no keyword can give
    is_async: bool = False
    supplied: Sequence[str] = ()  # the keywords that a reward's dialect offers
    gets_columns: bool = True  # whether it offers the data's columns too
    used_args: Sequence[str] = ()  # those of a reward's `args` that went into making it
    fingerprint: str = ""
    format_1_fingerprint: str = ""

    def takes(self, name: str) -> bool:
        return self.accepted is None or name in self.accepted


class LoadedFunction(NamedTuple):
    """A user's function, inside the worker."""

    call: Callable[..., Any]
    signature: Signature


Functions = Mapping[str, LoadedFunction]


class Spec(ABC):
    """How a worker gets a function."""

    @abstractmethod
    def load(self, name: str) -> LoadedFunction:
        """Import or build the function, in the worker. `name` is for messages. Raises InputError."""


@dataclass(frozen=True, slots=True)
class Setup:
    """A worker's first request: load these. The answer is a Signature for each name, or a Failure."""

    functions: Mapping[str, Spec]
    search_path: list[str]
    began: float = 0.0  # the wall-clock time at which the run first read its code
    environments: Mapping[str, Spec] = field(default_factory=dict)  # loaded only if a reward takes their instances
    call_modules: Sequence[str] = ()  # of the WorkerCalls to come, so that none spends its deadline on our imports


class WorkerCall(ABC):
    """A request that carries itself out in the worker. If it raises, the answer is a Failure."""

    name: str

    @abstractmethod
    def run(self, functions: Functions) -> object:
        """Make the call, in the worker, and return its answer as plain data."""

    @property
    def given(self) -> object:
        """The input that came from the model or the data. An address in it is not the function's own server."""
        return None

    def keywords(self, functions: Functions) -> Collection[str]:
        """Return the names that the function was offered, for the advice if it fails."""
        return ()


@dataclass(frozen=True, slots=True)
class WithFiles:
    """A request or an answer, with the pinned source files that the other side has not seen yet."""

    message: Any
    files: Mapping[str, bytes]


Value = float | list[float] | Failure | None  # for one completion; a list has one number a token


@dataclass(frozen=True, slots=True, kw_only=True)
class Scores:
    """What one call of a reward or an advantage function returned and logged."""

    values: list[Value]
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: Mapping[str, list[Any]] = field(default_factory=dict)
    warnings: Mapping[str, str] = field(default_factory=dict)  # by topic; each completes "The reward ..."
    connected: bool = False  # whether the call opened a network connection
