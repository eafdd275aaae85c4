"""Killable processes for user code. One is started at first, and more only while calls queue."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headway.core.errors import InputError
from headway.rollout.calls import Failure, Scores, Setup, Signature
from headway.runtime.faults import ChildLostError, Fault
from headway.runtime.launcher import Here, Site
from headway.runtime.reporter import Reporter
from headway.runtime.supervised import Launch, Supervised
from headway.runtime.supervisor import Restarts
from headway.runtime.waiting import now, together, wait

Result = Scores | Failure
_GROW_AFTER = 0.25  # seconds for which a call queues before another process is started


@dataclass(slots=True, eq=False)
class _Call:
    request: object
    what: str
    seconds: float | None
    result: asyncio.Future[Any]  # for a request of None, the process itself
    queued_at: float = field(default_factory=now)


async def ask(child: Supervised, request: object, *, what: str, seconds: float | None) -> Any:
    """Return a worker's answer, or a Failure if the worker is lost."""
    try:
        return await child.ask(request, what=what, seconds=seconds)
    except ChildLostError as lost:
        fault = lost.fault
        return Failure(kind=fault.kind, what=fault.happened, evidence=fault.evidence, pid=fault.pid)


class Pool:
    def __init__(
        self, launch: Launch, setup: Setup, size: int, reporter: Reporter, site: Callable[[], Site] = Here
    ) -> None:
        """site() says where the next process goes."""
        self._site = site
        self._launch, self._setup, self._size, self._reporter = launch, setup, size, reporter
        self._restarts = Restarts(launch.patience.restarts, reporter)
        self._children: set[Supervised] = set()
        self._idle: list[Supervised] = []
        self._queue: deque[_Call] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._hiring = 0
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._signatures: dict[str, Signature] | None = None

    async def start(self) -> dict[str, Signature]:
        """Import the functions once. Raises InputError if that fails."""
        await self._hire()
        assert self._signatures is not None
        return self._signatures

    async def map(
        self,
        requests: Sequence[object],
        *,
        what: str,
        seconds: float | None,
        enough: Callable[[Result], bool] = lambda result: False,
    ) -> list[Result | None]:
        """Make the calls side by side, each within `seconds`. Once a result is `enough`, the rest give None."""
        loop = asyncio.get_running_loop()
        calls = [_Call(request, what, seconds, loop.create_future()) for request in requests]

        def consider(future: asyncio.Future[Result]) -> None:
            if not future.cancelled() and (future.exception() or enough(future.result())):
                for call in calls:
                    call.result.cancel()

        for call in calls:
            call.result.add_done_callback(consider)
        await self._settle(calls, what)
        return [None if call.result.cancelled() else call.result.result() for call in calls]

    @contextlib.asynccontextmanager
    async def lease(self, what: str) -> AsyncIterator[Supervised]:
        """Hold one process for several calls, made with `ask`. One that is given back in mid-call is killed."""
        claim = _Call(None, what, None, asyncio.get_running_loop().create_future())
        try:
            await self._settle([claim], f"a free process for {what}")
            yield claim.result.result()
        finally:
            if not (claim.result.cancelled() or claim.result.exception()):
                if (child := claim.result.result()).busy:
                    self._spawn(child.close())
                elif child in self._children and not child.ailing:
                    self._idle.append(child)
                self._dispatch()

    async def retire(self, pids: Collection[int]) -> None:
        """End these processes if they are idle, so that the next calls get fresh ones."""
        leaving = [child for child in self._idle if child.pid in pids]
        self._idle = [child for child in self._idle if child not in leaving]
        await together(child.close(grace=0.2) for child in leaving)

    async def close(self) -> None:
        self._closed = True
        await together(child.close(grace=1.0 if child in self._idle else 0.0) for child in list(self._children))

    async def _settle(self, calls: list[_Call], what: str) -> None:
        def moved() -> float:
            return max((child.moved for child in self._children), default=0.0)

        self._queue.extend(calls)
        self._dispatch()
        limit = self._launch.patience.startup + self._launch.patience.stall  # a backstop: each child is watched
        try:
            if pending := [call.result for call in calls if not call.result.done()]:
                await wait(
                    asyncio.wait(pending), what=what, whom="the user-code pool", seconds=limit, moved=moved, idle=True
                )
        finally:
            for call in calls:
                call.result.cancel()

    def _dispatch(self) -> None:
        while self._queue and not self._closed and (self._queue[0].result.done() or self._idle):
            if (call := self._queue.popleft()).result.done():
                continue
            if call.request is None:
                call.result.set_result(self._idle.pop())
            else:
                self._spawn(self._run(self._idle.pop(), call))
        if self._timer:
            self._timer.cancel()
        if not self._queue or self._closed:
            return
        staff = max(len(self._children), self._hiring)
        if not staff or (staff < self._size and now() - self._queue[0].queued_at > _GROW_AFTER and self._hiring < 2):
            self._hiring += 1
            self._spawn(self._grow())
        self._timer = asyncio.get_running_loop().call_later(_GROW_AFTER / 2, self._dispatch)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def _run(self, child: Supervised, call: _Call) -> None:
        result = await ask(child, call.request, what=call.what, seconds=call.seconds)
        if not child.busy:
            self._idle.append(child)
        if not call.result.done():
            call.result.set_result(result)
        self._dispatch()

    async def _grow(self) -> None:
        try:
            await self._hire()
        except Exception as error:
            if self._children:  # the others can do the work, as when a second copy of a model does not fit
                self._size = len(self._children)
                self._reporter.warn_once("pool", f"Carrying on with {self._size} user-code processes. {error}")
            while self._queue and not self._children:
                with contextlib.suppress(asyncio.InvalidStateError):
                    self._queue.popleft().result.set_exception(error)
        finally:
            self._hiring -= 1
        self._dispatch()

    async def _hire(self) -> None:
        while not self._closed:
            self._children.add(child := self._site().start(self._launch))
            child.ended.add_done_callback(lambda _, child=child: self._dismiss(child))  # type: ignore[misc]
            try:
                answer = await child.ask(self._setup, what="the import of your code")
            except ChildLostError as lost:
                await self._import_failed(lost.fault)
                continue
            if isinstance(answer, Failure):
                await child.close()
                raise InputError(answer.what)
            self._restarts.progressed()
            self._signatures = self._signatures or answer
            self._idle.append(child)
            return

    async def _import_failed(self, fault: Fault) -> None:
        """Try again only where the cause may have come from outside."""
        if fault.kind in ("overdue", "memory"):
            limit = "deadlines.startup" if fault.kind == "overdue" else "user_code.memory_gb"
            advice = f"Move that work out of the import, or raise {limit}."
            raise await self._reporter.giving_up(replace(fault.incident("Gave up."), advice=advice))
        if fault.kind == "died" and not fault.from_outside:
            raise InputError(f"{fault} Import the file in Python to see why.")
        await self._restarts.allow(fault)

    def _dismiss(self, child: Supervised) -> None:
        self._children.discard(child)
        if child in self._idle:
            self._idle.remove(child)
            if not child.ended.cancelled() and (fault := child.ended.result()):
                self._spawn(self._reporter.incident(fault.incident("It will be replaced."), every_time=True))
        self._dispatch()
