"""Killable processes for user code. One is started at first, and more only while calls queue."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headway.errors import HeadwayError, InputError
from headway.runtime.launch.launcher import LocalSite, Site
from headway.runtime.process.faults import ChildLostError, Fault
from headway.runtime.process.supervised import Launch, Supervised
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.supervisor import Restarts
from headway.runtime.waiting import now, together, wait
from headway.types import Failure
from headway.workers.calls import Scores, Setup, Signature, WithFiles

Result = Scores | Failure
_GROW_AFTER = 0.25  # seconds for which a call queues before another process is started
_STARTING_AT_ONCE = 2
_SPARE_SECONDS = 5.0  # that a spare process may take to start, beyond three times what the first one took


@dataclass(slots=True, eq=False)
class _Call:
    """An entry in the queue: a request for a process to answer, or a claim on a whole process."""

    request: object
    what: str
    seconds: float | None
    result: asyncio.Future[Any]  # for a request of None, the process itself
    optional: bool = False  # whether None will do in place of a process
    started: bool = False
    queued_at: float = field(default_factory=now)


class Pool:
    """Queues calls of the user's code, and runs them in up to `size` worker processes, replacing any that is lost."""

    def __init__(
        self,
        launch: Launch,
        setup: Setup,
        size: int,
        reporter: Reporter,
        site: Callable[[], Site] = LocalSite,
        *,
        user_files: dict[str, bytes] | None = None,
        outage: float = 0.0,
    ) -> None:
        """site() says where the next process goes.

        user_files: the source files that the run has pinned. Its pools share this dict, and add to it.
        outage: the seconds for which the holder of a process may wait for a server.
        """
        self._site = site
        self._user_files = {} if user_files is None else user_files
        self._launch = launch
        self._setup = setup
        self.size = size
        self.search_path = setup.search_path
        self._reporter = reporter
        self._restarts = Restarts(launch.patience.restarts, reporter)
        self._queue_seconds = launch.patience.startup + launch.patience.stall + outage
        self._children: dict[Supervised, int] = {}  # each with the number of pinned files that it has been sent
        self._ready: set[Supervised] = set()  # those that have imported the code
        self._idle: list[Supervised] = []
        self._starting: list[float] = []  # when each start that is under way began
        self._queue: deque[_Call] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._worked_at = now()  # when a process last answered a call or was handed over
        self._spare_seconds = _SPARE_SECONDS
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None

    async def start(self) -> dict[str, Signature]:
        """Import the functions once. Raises InputError if that fails."""
        began = now()
        signatures = await self._add_process()
        self._spare_seconds += 3 * (now() - began)
        return signatures

    async def map(
        self,
        requests: Sequence[object],
        *,
        what: str,
        seconds: float | None,
        enough: Callable[[Result], bool] = lambda result: False,
        urgent: bool = False,
    ) -> list[Result | None]:
        """Make the calls side by side, each within `seconds`. Once a result is `enough`, those not begun give None.

        `urgent` calls go to the front of the queue.
        """
        loop = asyncio.get_running_loop()
        calls = [_Call(request, what, seconds, loop.create_future()) for request in requests]

        def cancel_unneeded(future: asyncio.Future[Result]) -> None:
            if future.cancelled():
                return
            if future.exception():
                for call in calls:
                    call.result.cancel()
            elif enough(future.result()):
                for call in calls:
                    if not call.started:
                        call.result.cancel()

        for call in calls:
            call.result.add_done_callback(cancel_unneeded)
        if urgent:
            self._queue.extendleft(reversed(calls))
        else:
            self._queue.extend(calls)
        await self._wait_for_calls(calls, what)
        return [None if call.result.cancelled() else call.result.result() for call in calls]

    def lease(self, what: str) -> contextlib.AbstractAsyncContextManager[Supervised]:
        """Hold one process for several calls, made with `ask`. Whoever holds one already must use `spare` instead."""
        return self._holding(f"a free process for {what}", optional=False)

    def spare(self, what: str) -> contextlib.AbstractAsyncContextManager[Supervised | None]:
        """Hold a process that is idle or can be started now, or else yield None.

        It never waits for other holders to finish, since they may be asking for a second process too.
        """
        return self._holding(f"a new process for {what}", optional=True)

    async def ask(self, child: Supervised, request: object, *, what: str, seconds: float | None) -> Any:
        """Return the answer of a process that the caller holds, or a Failure if that process is lost."""
        try:
            return await self._exchange(child, request, what, seconds)
        except ChildLostError as lost:
            fault = lost.fault
            return Failure(kind=fault.kind, what=fault.happened, evidence=fault.evidence, pid=fault.pid)
        finally:
            self._worked_at = now()

    async def retire(self, pids: Collection[int]) -> None:
        """End these processes if they are idle, so that the next calls get fresh ones."""
        leaving = [child for child in self._idle if child.pid in pids]
        self._idle = [child for child in self._idle if child not in leaving]
        await together(child.close(grace=0.2) for child in leaving)

    async def close(self) -> None:
        self._closed = True
        await together(child.close(grace=1.0 if child in self._idle else 0.0) for child in list(self._children))

    @contextlib.asynccontextmanager
    async def _holding(self, what: str, *, optional: bool) -> AsyncIterator[Any]:
        """Claim a process, and give it back afterwards. One that is given back in mid-call is killed."""
        claim = _Call(None, what, None, asyncio.get_running_loop().create_future(), optional)
        if optional:  # its episode is under way, and so goes before those that have not begun
            self._queue.appendleft(claim)
        else:
            self._queue.append(claim)
        try:
            await self._wait_for_calls([claim], what)
            yield claim.result.result()
        finally:
            answered = not (claim.result.cancelled() or claim.result.exception())
            child = claim.result.result() if answered else None
            if child:
                if child.busy:
                    self._spawn(child.close())
                else:
                    self._release(child)
                self._dispatch()

    async def _exchange(self, child: Supervised, request: object, what: str, seconds: float | None) -> Any:
        """Send a request with the pinned files that the process lacks, and keep those that come with its answer."""
        already_sent = self._children.get(child, 0)
        unsent = dict(itertools.islice(self._user_files.items(), already_sent, None))
        if child in self._children:
            self._children[child] = len(self._user_files)
        answer: WithFiles = await child.ask(WithFiles(request, unsent), what=what, seconds=seconds)
        for path, source in answer.files.items():
            self._user_files.setdefault(path, source)
        return answer.message

    async def _wait_for_calls(self, calls: list[_Call], what: str) -> None:
        self._dispatch()
        try:
            if pending := [call.result for call in calls if not call.result.done()]:
                await wait(
                    asyncio.wait(pending),
                    what=what,
                    whom="the user-code pool",
                    seconds=self._queue_seconds,
                    moved=self._moved,
                    idle=True,
                )
        finally:
            for call in calls:
                call.result.cancel()

    def _moved(self) -> float:
        """Return when the work that the queue waits for last moved: the calls ahead, or with no process, an import."""
        candidates = self._ready or self._children
        working = [child for child in candidates if child.busy]
        return max([self._worked_at, *(child.moved for child in working)])

    def _dispatch(self) -> None:
        """Move the queue on. While calls remain in it, a timer runs this again."""
        if self._timer:
            self._timer.cancel()
        if self._closed:
            return
        self._assign_idle_processes()
        if not self._queue:
            return
        if self._should_grow():
            began = now()
            self._starting.append(began)
            self._spawn(self._grow(began))
        self._turn_away_optional()
        self._timer = asyncio.get_running_loop().call_later(_GROW_AFTER / 2, self._dispatch)

    def _assign_idle_processes(self) -> None:
        """Give idle processes to the calls at the front of the queue, and drop those that are already done."""
        while self._queue and (self._queue[0].result.done() or self._idle):
            call = self._queue.popleft()
            if call.result.done():
                continue
            call.started = True
            self._worked_at = now()
            child = self._idle.pop()
            if call.request is None:
                call.result.set_result(child)
            else:
                self._spawn(self._run(child, call))

    def _should_grow(self) -> bool:
        """Return whether to start another process for the queue, which is not empty."""
        processes = len(self._ready) + len(self._starting)
        if not processes:
            return True
        first, last = self._queue[0], self._queue[-1]
        queued_long = now() - min(first.queued_at, last.queued_at) > _GROW_AFTER
        has_room = processes < self.size and len(self._starting) < _STARTING_AT_ONCE
        return has_room and (queued_long or first.optional)

    def _turn_away_optional(self) -> None:
        """Answer None to those who want a spare process, unless one is about to be ready."""
        for call in itertools.takewhile(lambda call: call.optional, self._queue):
            coming = self._starting and now() - min(call.queued_at, *self._starting) < self._spare_seconds
            if not (coming or call.result.done()):
                call.result.set_result(None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _release(self, child: Supervised) -> None:
        if child in self._ready and not (child.busy or child.ailing):
            self._idle.append(child)

    async def _run(self, child: Supervised, call: _Call) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):  # nobody wants the result any more
            try:
                result = await self.ask(child, call.request, what=call.what, seconds=call.seconds)
            except Exception as error:
                self._spawn(child.close())
                call.result.set_exception(error)
            else:
                self._release(child)
                call.result.set_result(result)
        self._dispatch()

    async def _grow(self, began: float) -> None:
        """Add a process. If that fails, carry on with the others; if there are none, fail every queued call."""
        try:
            await self._add_process()
        except Exception as error:
            others = len(self._ready) + len(self._starting) - 1
            if others:  # as when a second copy of a model does not fit
                self.size = others
                self._reporter.warn_once("pool", f"Carrying on with fewer user-code processes. {error}")
            else:
                while self._queue:
                    with contextlib.suppress(asyncio.InvalidStateError):
                        self._queue.popleft().result.set_exception(error)
        finally:
            self._starting.remove(began)
        self._dispatch()

    async def _add_process(self) -> dict[str, Signature]:
        while not self._closed:
            child = self._site().start(self._launch)
            self._children[child] = 0
            child.ended.add_done_callback(lambda _, child=child: self._on_process_ended(child))  # type: ignore[misc]
            try:
                answer = await self._exchange(child, self._setup, "the import of your code", None)
            except ChildLostError as lost:
                if not self._closed:  # or else we ended it ourselves
                    await self._import_failed(lost.fault)
                continue
            if isinstance(answer, Failure):
                await child.close()
                raise InputError(answer.what)
            self._restarts.progressed()
            if child in self._children:  # it may have died since it answered
                self._ready.add(child)
                self._idle.append(child)
            return dict(answer)
        return {}

    async def _import_failed(self, fault: Fault) -> None:
        """Raise for a process that was lost during the import, unless the cause may have come from outside."""
        if fault.kind in ("overdue", "memory"):
            limit = "deadlines.startup" if fault.kind == "overdue" else "user_code.memory_gb"
            advice = f"Move that work out of the import, or raise {limit}."
            if self._ready:
                raise HeadwayError(f"{fault} {advice}")
            raise await self._reporter.giving_up(replace(fault.incident("Gave up."), advice=advice))
        if fault.kind == "died" and not fault.from_outside:
            raise InputError(f"{fault} Import the file in Python to see why.")
        await self._restarts.allow(fault)

    def _on_process_ended(self, child: Supervised) -> None:
        del self._children[child]
        self._ready.discard(child)
        if child in self._idle:
            self._idle.remove(child)
            fault = None if child.ended.cancelled() else child.ended.result()
            if fault:
                self._spawn(self._reporter.incident(fault.incident("It will be replaced."), every_time=True))
        self._dispatch()
