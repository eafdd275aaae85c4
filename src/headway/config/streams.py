"""A reference to a stream of rows, which can cross processes without being run."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from headway.config import reasoning_gym
from headway.config.functions import Function
from headway.utils import pickling

_SPEC = re.compile(r"(?!hf:)(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*")


@dataclass(frozen=True, slots=True)
class Stream:
    """Rows that the user's code makes one after another.

    One that can be named or pickled is read in a worker. Any other, such as a generator object, stays in the caller.
    """

    function: Function  # one that stays in the caller has only a name here
    key: str | None = None  # by which the caller knows one that stays there
    served: bool = False  # whether the caller is ready to answer for it
    held: Any = field(default=None, compare=False, repr=False)  # that one itself, in the caller alone

    @classmethod
    def of(cls, value: Any) -> Stream:
        """Refer to a function that gives rows, or to an iterable of them."""
        inner = value.func if isinstance(value, functools.partial) else value
        name = f"<{getattr(inner, '__name__', type(inner).__name__).strip('<>')}>"
        if isinstance(value, Iterator):  # a copy would leave the user's own where it was
            return cls(Function(name), str(id(value)), held=value)
        try:
            return cls(Function(name, pickling.dumps(value)))
        except Exception:
            return cls(Function(name), str(id(value)), held=value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.function, self.key, self.served)

    @property
    def name(self) -> str:
        """What messages call it."""
        return f"the stream {self.function.name}" if self._from_python else f"the stream {self.function.spec}"

    @property
    def stored(self) -> str:
        """What config.toml holds for it."""
        return f"<the stream {self.function.name} from Python>" if self._from_python else self.function.spec

    @property
    def _from_python(self) -> bool:
        return self.function.spec.startswith("<")


def names_stream(text: str, base: str | os.PathLike[str] = "") -> bool:
    """Return whether a string is "file.py:name", "module:name" or a task of reasoning-gym, and not a file."""
    if text.startswith(reasoning_gym.PREFIX):
        return True
    return bool(_SPEC.fullmatch(text)) and not os.path.exists(os.path.join(base, text))


def is_stream(value: object) -> bool:
    """Return whether a value from Python is a function, or an iterable without a length."""
    if isinstance(value, Iterable):
        return not isinstance(value, Sized)
    return callable(value)


def streams_in(value: object) -> Iterator[Stream]:
    """Yield the streams in a table of settings."""
    if isinstance(value, Stream):
        yield value
    elif isinstance(value, BaseModel | Mapping):
        for inner in dict(value).values():
            yield from streams_in(inner)
