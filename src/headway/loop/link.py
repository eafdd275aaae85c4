"""The controller's hold on its learner: replace it when it is lost, and ask for less when memory runs out."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from headway.core import protocol
from headway.core.errors import InputError
from headway.core.events import Incident, Job, Memo
from headway.core.protocol import Limits, Refusal, Request
from headway.loop.limits import SMALLER, Divisible, lower, what_would_fit
from headway.runtime.child import Child, Launch
from headway.runtime.faults import ChildLostError
from headway.runtime.reporter import Reporter
from headway.runtime.supervisor import Restarts
from headway.runtime.waiting import wait

R = TypeVar("R")

_ALLOCATORS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # huge pages: far fewer faults on fresh activations
_KILLS_THAT_MEAN_MEMORY = 3  # a monitor in user space leaves no trace, but kills at the same point every time


class LearnerLostError(Exception):
    """The learner has been replaced by one that knows nothing."""


class LearnerLink:
    loaded: protocol.Loaded
    limits: Limits

    def __init__(self, job: Job, reporter: Reporter) -> None:
        """Start the process now, so that its imports overlap with the controller's checks."""
        self._launch = Launch(
            role="learner",
            module="headway.learner.worker",
            patience=job.patience,
            folder=job.folder,
            environment={name: os.environ.get(name, value) for name, value in _ALLOCATORS.items()},
        )
        self._reporter, self._restarts = reporter, Restarts(job.patience.restarts, reporter)
        self._lowered = Limits(**job.memo) if isinstance(job.memo, dict) else None
        self._kills: list[str] = []  # what it was doing at each SIGKILL since the last new step
        self._pending: Request[Any] | None = None
        self._replacing: asyncio.Task[None] | None = None
        self._start()

    async def persist(self, load: protocol.Load | None, work: Callable[[], Awaitable[R]]) -> R:
        """Load a learner and do the work. Whenever the learner is lost, start over with its replacement."""

        async def attempt() -> R:
            if load is not None:
                await self._load(load)
            return await work()

        while True:
            await self._await_replacement()
            self._replacing = None
            try:
                return await attempt()
            except LearnerLostError:
                continue

    async def ask(self, build: Callable[[], Request[R]], what: str) -> R:
        """Return the answer. build() is called again after the limits are lowered. Raises LearnerLostError."""
        while True:
            self.check()
            self._pending = request = build()
            try:
                answer = await self._child.ask(request, what=what)
            except ChildLostError:
                raise LearnerLostError from None
            self._pending = None
            if not isinstance(answer, Refusal):
                return answer  # type: ignore[no-any-return]
            await self._heed(answer, request, what)

    def check(self) -> None:
        if self._replacing:
            raise LearnerLostError

    def progressed(self) -> None:
        self._restarts.progressed()
        self._kills.clear()

    async def close(self) -> None:
        if self._replacing:
            self._replacing.cancel()
        await self._child.close()

    def _start(self) -> None:
        self._child = Child(self._launch)
        self._child.ended.add_done_callback(self._on_end)

    def _on_end(self, ended: asyncio.Task[Any]) -> None:
        """React at once, even if the controller is busy with something else."""
        if not ended.cancelled() and ended.result():
            self._replacing = asyncio.ensure_future(self._replace())

    async def _replace(self) -> None:
        fault, request, self._pending = self._child.ended.result(), self._pending, None
        assert fault
        self._kills += [fault.doing] if fault.killed else []
        repeatedly = self._kills[-_KILLS_THAT_MEAN_MEMORY:] == [fault.doing] * _KILLS_THAT_MEAN_MEMORY
        if isinstance(request, Divisible) and (fault.oom_killed or (repeatedly and self._can_lower(request))):
            await self._lower(request, str(fault), fault.evidence, boldly=True)
        else:
            await self._restarts.allow(fault)
        self._start()

    async def _await_replacement(self) -> None:
        if self._replacing:
            await wait(
                self._replacing, what="a new learner", whom="this process", seconds=self._launch.patience.startup
            )

    async def _load(self, request: protocol.Load) -> None:
        first = not hasattr(self, "loaded")
        self.loaded = await self.ask(lambda: request, "the model to load")
        self.limits = self._lowered or self.loaded.limits
        if first:
            self._reporter.notice(self.loaded.description)
        for notice in self.loaded.notices:
            self._reporter.warn_once(notice, notice)

    async def _heed(self, refusal: Refusal, request: Request[Any], what: str) -> None:
        if refusal.cause == "input":
            raise InputError(refusal.message)
        if refusal.cause == "disk":
            raise OSError(f"{refusal.message}, in the learner, while waiting for {what}")
        evidence = {"Stack": refusal.stack}
        if refusal.cause == "memory":
            return await self._lower(
                request, f"The learner ran out of memory, asked for {what}.", evidence, boldly=False
            )
        advice = 'Start again with a lower optimizer.lr; in float16, try dtype = "bfloat16" or "float32".'
        incident = Incident(
            kind="gave-up-numbers", summary=refusal.message, action="Gave up.", advice=advice, evidence=evidence
        )
        raise await self._reporter.giving_up(incident)

    def _can_lower(self, request: Divisible) -> bool:
        return lower(self.limits, request, shared=self.loaded.shared, boldly=True) is not None

    async def _lower(self, request: Request[Any], summary: str, evidence: dict[str, str], *, boldly: bool) -> None:
        incident = Incident(kind="out-of-memory", summary=summary, action="Gave up.", advice=SMALLER, evidence=evidence)
        if not isinstance(request, Divisible):
            raise await self._reporter.giving_up(replace(incident, kind="gave-up-memory"))
        lowered = lower(self.limits, request, shared=self.loaded.shared, boldly=boldly)
        if lowered is None:
            advice = what_would_fit(request, self.loaded.longest_sequence)
            raise await self._reporter.giving_up(replace(incident, kind="gave-up-memory", advice=advice))
        changes = [f"memory.{k} = {str(v).lower()}" for k, v in asdict(lowered).items() if v != getattr(self.limits, k)]
        self.limits = self._lowered = lowered
        self._reporter.send(Memo(asdict(lowered)))
        action = f"Trying again with {' and '.join(changes)}; the gradient stays the same."
        advice = "Nothing is needed. To start there next time, put that in your settings."
        await self._reporter.incident(replace(incident, action=action, advice=advice), every_time=True)
