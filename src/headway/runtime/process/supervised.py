"""A parent's handle on a child process, on this machine or another."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headway.events import Patience, ProcessState
from headway.runtime.process.faults import ChildLostError, Fault, who
from headway.runtime.waiting import now, wait
from headway.utils.text import known_secrets

KILL_SECONDS = 10.0  # a process in uninterruptible sleep cannot die; go on without it
_CLEAN_UP_SECONDS = 3 * KILL_SECONDS  # to collect a fault's evidence and kill the process's tree

_living: list[Supervised] = []


def states() -> tuple[ProcessState, ...]:
    """Return what every process below this one is doing."""
    return tuple(state for child in _living for state in child.states())


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """What to start. `module` has a function main(connection)."""

    role: str
    module: str
    patience: Patience
    folder: Path | None  # the run, whose logs/ gets the output
    environment: Mapping[str, str] = field(default_factory=dict)
    descriptors: Sequence[int] = ()
    memory_limit: float | None = None
    label: str = ""  # tells it from others of its role
    sparseness: int = 1  # it reports, and is looked at, this many times less often than usual
    secrets: frozenset[str] = field(default_factory=known_secrets, repr=False)  # for a log kept on another machine


class Supervised(ABC):
    """A child process that is watched from its start, busy or idle.

    At a fault its stack is taken, its tree is killed and `ended` is set.
    """

    pid: int

    def __init__(self, launch: Launch, ended: asyncio.Future[Fault | None]) -> None:
        self.launch = launch
        self.ended = ended
        self.ailing = False  # set as soon as a fault is seen, before the stack is taken
        self.collectives = 0  # how many a rank has entered, by its last heartbeat
        self.heard = now()  # when that heartbeat came
        self._answer: asyncio.Future[Any] | None = None
        _living.append(self)
        ended.add_done_callback(lambda _: _living.remove(self))

    def __str__(self) -> str:
        return f"the {who(self.launch.role, self.launch.label, self.pid)}"

    @property
    def busy(self) -> bool:
        """Whether the last request is unanswered."""
        return self._answer is not None and not self._answer.done()

    async def ask(self, request: object, *, what: str, seconds: float | None = None, idle: bool = False) -> Any:
        """Return a worker's answer, or raise ChildLostError.

        With `seconds` the worker may stay silent for that long; otherwise it must keep showing progress.
        An `idle` request holds nothing up.
        """
        answer = self._answer = asyncio.get_running_loop().create_future()
        self._request(request, seconds)
        either = asyncio.wait([answer, self.ended], return_when=asyncio.FIRST_COMPLETED)
        patience = self.launch.patience
        # These are only a backstop: whatever watches the process acts first.
        limit = patience.stall + _CLEAN_UP_SECONDS
        ceiling = patience.ceiling + _CLEAN_UP_SECONDS
        await wait(
            either, what=what, whom=str(self), seconds=limit, moved=lambda: self.moved, ceiling=ceiling, idle=idle
        )
        if answer.done():
            return answer.result()
        doing = self.states()[0].doing  # with no fault of its own, it was closed along with its gang or pool
        closed = Fault(
            role=self.launch.role, pid=self.pid, kind="died", doing=doing, seconds=0.0, label=self.launch.label
        )
        raise ChildLostError(self.ended.result() or closed)

    async def close(self, grace: float = 0.0) -> None:
        """End the process and its tree, after giving it a moment to leave by itself."""
        self._hang_up(grace)
        limit = grace + self.launch.patience.stall + _CLEAN_UP_SECONDS
        await wait(asyncio.shield(self.ended), what="its exit", whom=str(self), seconds=limit)

    def _answered(self, value: object) -> bool:
        """Hand an answer to `ask`, and return whether it was accepted."""
        if self._answer is None or self._answer.done() or self.ailing:
            return False
        self._answer.set_result(value)
        return True

    @property
    @abstractmethod
    def moved(self) -> float:
        """The `now()` of its last progress."""

    @abstractmethod
    def states(self) -> tuple[ProcessState, ...]:
        """Return what this process is doing, followed by the processes below it."""

    @abstractmethod
    def allow(self, seconds: float | None) -> None:
        """Change how long the present call may still take."""

    @abstractmethod
    def excuse(self) -> None:
        """Count this moment as progress, because the process is rightly waiting for another."""

    @abstractmethod
    def _request(self, request: object, seconds: float | None) -> None: ...

    @abstractmethod
    def _hang_up(self, grace: float) -> None: ...
