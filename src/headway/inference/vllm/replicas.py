"""Several vLLM servers as one: a lost replica's requests go to another while it is brought back."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from headway.config import agents
from headway.config.config import Config
from headway.errors import HeadwayError, InputError
from headway.events import Incident
from headway.inference.vllm.client import Client, PictureInputs, ReplicaError, SilentError, Weights
from headway.inference.vllm.server import Starter
from headway.runtime.process.child import Child
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import follow, now, offload, pause, together, wait
from headway.types import Completion
from headway.utils.text import duration

T = TypeVar("T")

_AFFINITY = 32  # how many more requests a replica may have than the idlest, to keep a group on one replica


@dataclass(slots=True, eq=False)
class _Replica:
    """One server. `child` is its process, if headway started it."""

    number: int
    client: Client | None = None
    child: Child | None = None
    revival: asyncio.Task[None] | None = None  # brings it into service, at first and after each loss
    busy: int = 0  # requests under way
    losses: int = 0  # how often it has failed since the last new version
    asleep: bool = False

    @property
    def serving(self) -> bool:
        revival = self.revival
        if revival is None or not revival.done() or revival.cancelled():
            return False
        return not revival.exception()


class Replicas:
    """Spreads requests over the vLLM servers, keeps them on the same weights, and brings back those that fail."""

    def __init__(self, config: Config, starter: Starter | None, reporter: Reporter, longest: int) -> None:
        """With no starter, the servers are the user's. longest: tokens in a long prompt and its completion."""
        self._longest = longest
        self._config = config
        self._starter = starter
        self._reporter = reporter
        count = len(starter.gpus if starter else config.sampler.urls)
        self._all = [_Replica(number) for number in range(count)]
        self._patience = config.deadlines.stall
        self._weights: Weights | None = None  # what completions must come from; None between rounds

    def __len__(self) -> int:
        return len(self._all)

    async def start(self, *, patiently: bool) -> None:
        """Begin to bring every replica into service.

        Raises InputError for a server of the user's that does not answer. A run that is itself recovering passes
        `patiently`, and waits for that server instead.
        """
        settings = self._config.sampler
        key = agents.secret(settings.key_env, "sampler.key_env") if settings.key_env else None
        for replica, url in zip(self._all, settings.urls, strict=False):
            replica.client = Client(url, key, self._config.deadlines)
            try:
                await replica.client.answers()
            except ReplicaError as error:
                if not patiently:
                    raise InputError(f"The {replica.client.name} {error}. Check sampler.urls.") from None
        for replica in self._all:
            replica.revival = asyncio.ensure_future(self._revive(replica, None))
        if self._starter and self._starter.sleeps:  # it measures free memory as it starts, so it goes first
            await together(self._settled(replica) for replica in self._all)

    async def close(self) -> None:
        for replica in self._all:
            if replica.revival:
                replica.revival.cancel()
        await together(replica.child.close() for replica in self._all if replica.child)
        if self._starter:
            self._starter.close()

    async def use(self, weights: Weights) -> None:
        """Load these weights into every replica that is in service. No request may be under way."""
        if self._weights is not weights:
            for replica in self._all:
                if replica.serving:
                    replica.losses = 0
        self._weights = weights
        await self._update_all()

    async def rest(self) -> None:
        """Put servers that share the learners' GPUs to sleep, which frees their memory for the update."""
        if self._starter and self._starter.sleeps:
            await together(self._settled(replica) for replica in self._all)
            self._weights = None
            await self._update_all()

    async def complete(
        self,
        body: dict[str, Any],
        affinity: int,
        eos_ids: frozenset[int],
        pictures: PictureInputs | None,
        interrupted: Callable[[], bool],
    ) -> Completion:
        """Return one completion, trying again on another replica whenever one fails.

        Requests with the same `affinity` go to the same replica, unless that one is much busier than the idlest.
        """
        while True:
            serving = await self._serving()
            replica = serving[affinity % len(serving)]
            idlest = min(serving, key=lambda other: other.busy)
            if replica.busy > idlest.busy + _AFFINITY:
                replica = idlest
            assert replica.client
            replica.busy += 1
            try:
                request = functools.partial(replica.client.complete, body, eos_ids, pictures, interrupted)
                completion = await self._guard(replica, request)
                if completion:
                    return completion
            finally:
                replica.busy -= 1

    async def _update_all(self) -> None:
        serving = [replica for replica in self._all if replica.serving]
        await together(self._guard(one, functools.partial(self._bring_up_to_date, one)) for one in serving)

    async def _serving(self) -> list[_Replica]:
        """Return the replicas in service, waiting until there is one.

        Each revival has its own deadline. Once all have given up, the first replica's error is raised.
        """
        while True:
            serving = [replica for replica in self._all if replica.serving]
            if serving:
                return serving
            revivals = [replica.revival for replica in self._all if replica.revival]
            under_way = [task for task in revivals if not task.done()]
            if not under_way:
                revivals[0].result()
            first = asyncio.wait(under_way, return_when=asyncio.FIRST_COMPLETED)
            await follow(first, what="a replica", whom="vLLM")

    async def _settled(self, replica: _Replica) -> None:
        """Wait until the replica is in service, or has given up."""
        assert replica.revival
        await follow(asyncio.wait([replica.revival]), what="a replica", whom="vLLM")

    async def _guard(self, replica: _Replica, work: Callable[[], Awaitable[T]]) -> T | None:
        """Return the work's result, or take the replica out of service."""
        revival = replica.revival
        try:
            return await work()
        except ReplicaError as error:
            if replica.revival is revival:
                replica.revival = asyncio.ensure_future(self._revive(replica, error))
            return None

    async def _revive(self, replica: _Replica, error: ReplicaError | None) -> None:
        """Bring the replica into service, reporting each failure, until that works or the restarts are used up."""
        try:
            while True:
                if error:
                    await self._report(replica, error)
                try:
                    await self._reach(replica)
                    return await self._bring_up_to_date(replica)
                except ReplicaError as again:
                    error = again
        except HeadwayError as final:
            if any(other.serving for other in self._all):
                self._reporter.warn_once(f"replica {replica.number}", f"Carrying on with the other replicas. {final}")
            raise

    async def _reach(self, replica: _Replica) -> None:
        """Start a server of our own, or wait out the outage of one of the user's."""
        deadlines = self._config.deadlines
        if self._starter:
            for model_ref in self._starter.model_refs:
                await offload(model_ref.verify, what=f"the check of {model_ref.name}", seconds=deadlines.startup)
            replica.child, url = self._starter.start(replica.number)
            replica.client = Client(url, self._starter.key, deadlines)
            replica.asleep = False
        client = replica.client
        assert client
        client.patience = self._patience
        client.weights = None
        if replica.child:
            await self._await_start(replica, replica.child, client)
            return

        async def probe() -> None:
            try:
                await client.answers()
            except ReplicaError as error:
                raise DownError(str(error)) from None

        remote = Remote("vLLM server", f"at {client.address}", probe, deadlines, self._reporter)
        with contextlib.closing(remote):
            await remote.recover()

    async def _await_start(self, replica: _Replica, child: Child, client: Client) -> None:
        began = now()
        limit = self._config.deadlines.startup
        while True:
            try:
                return await client.answers()
            except ReplicaError as error:
                if child.ended.done():
                    raise
                if now() - began > limit:
                    incident = self._incident(replica, error, f"Gave up after waiting {duration(limit)} for it.")
                    raise await self._reporter.giving_up(replace(incident, kind="gave-up-outage")) from None
            await wait(pause(0.5), what="its first answer", whom=f"the {client.name}", seconds=5)

    async def _bring_up_to_date(self, replica: _Replica) -> None:
        """Wake the replica and load the current weights, or put it to sleep if it sleeps between rounds."""
        client = replica.client
        assert client
        client.require_context(self._longest)
        while True:  # what is wanted may change meanwhile
            wanted = self._weights
            sleeps = bool(self._starter and self._starter.sleeps)
            should_sleep = wanted is None
            if sleeps and replica.asleep != should_sleep:
                await client.command("/sleep?level=1" if should_sleep else "/wake_up")
                replica.asleep = should_sleep
            elif wanted and client.weights is not wanted:
                unchecked = client.weights is None
                await client.load(wanted)
                if unchecked:
                    await client.check_logprobs(self._config.sampling)
            else:
                return

    async def _report(self, replica: _Replica, error: ReplicaError) -> None:
        """Count and report a loss, and stop the server if it is ours. Raises GaveUpError at one loss too many."""
        limit = self._config.recovery.restarts
        replica.losses += 1
        if isinstance(error, SilentError):  # so that a pass which is merely long cannot be cut short again and again
            self._patience = min(2 * self._patience, self._config.deadlines.startup)
        if replica.child:
            await pause(0.5, unless=replica.child.ended)  # its exit code says more than a broken connection
        then = "Restarting it" if replica.child else "Waiting for it"
        incident = self._incident(
            replica, error, f"{then} ({replica.losses} of {limit}); its requests go to any other."
        )
        if replica.child:
            await replica.child.close()
        if replica.losses > limit:
            action = f"Gave up after {limit} restarts in a row (recovery.restarts) brought no new step."
            raise await self._reporter.giving_up(replace(incident, kind="gave-up-sampler", action=action))
        await self._reporter.incident(incident, every_time=True)

    def _incident(self, replica: _Replica, error: ReplicaError, action: str) -> Incident:
        child = replica.child
        if child and child.ended.done():
            fault = child.ended.result()
            if fault:
                return fault.incident(action)
        name = replica.client.name if replica.client else None
        process = f", {child}," if child else ""
        return Incident(
            kind="sampler-lost",
            summary=f"The {name}{process} {error}.",
            action=action,
            advice="See its log (ours are in logs/sampler.log). If it is only slow, raise deadlines.stall.",
            evidence={"Last output": child.output if child else ""},
        )
