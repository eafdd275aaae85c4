"""The controller's client for its learners: replace them when one is lost, and ask for less when memory runs out."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

from headway import protocol
from headway.config.config import Config
from headway.config.tables import Memory
from headway.errors import InputError
from headway.events import Handover, Incident, Job
from headway.learner.client import placing
from headway.learner.client.feature_trials import FeatureTrials
from headway.learner.client.limits import SMALLER, Divisible, lower, tightest, what_would_fit
from headway.model_ref import no_hub_kernels
from headway.protocol import Limits, Refusal, Request
from headway.runtime.launch.launcher import LOOPBACK, Launcher
from headway.runtime.process.faults import ChildLostError, Fault
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.gang import Gang, sparseness_for
from headway.runtime.supervision.supervisor import Restarts
from headway.runtime.waiting import together, wait

logger = logging.getLogger(__name__)

R = TypeVar("R")

# Huge pages mean far fewer faults on fresh activations. With no caches of small blocks, freed tensors coalesce.
ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
_KILLS_THAT_MEAN_MEMORY = 3  # a monitor in user space leaves no trace, but kills at the same point every time
_FIRST_GATHER = protocol.TryFeature("paged_cache")
_TRANSPORT = ("NCCL_", "GLOO_", "TORCH_NCCL_")


class LearnerLostError(Exception):
    """The learners have been replaced by new processes, which have nothing loaded."""


class _RefusedError(Exception):
    """A rank has refused a request. It is unfit to go on, or the others may be waiting for it in a collective."""


class LearnerClient:
    """Starts the learner processes and sends them requests.

    If one is lost, all are replaced and the work starts over: see `run_with_restarts`. If memory runs out, `limits`
    are lowered and the request is tried again.
    """

    loaded: protocol.Loaded
    limits: Limits
    verdicts: list[protocol.FeatureVerdict]
    sharded = False
    sparseness = 1  # see `Launch`

    def __init__(self, job: Job, config: Config, launcher: Launcher, reporter: Reporter, role: str = "learner") -> None:
        self._launch = Launch(
            role=role,
            module="headway.learner.worker",
            patience=job.patience,
            folder=job.folder,
            environment={name: os.environ.get(name, value) for name, value in ALLOCATOR.items()} | no_hub_kernels(),
        )
        self._config = config
        self._launcher = launcher
        self._reporter = reporter
        self._restarts = Restarts(job.patience.restarts, reporter)
        self._handover = f"{role} limits"
        self._lowered = Limits(**job.handovers[self._handover]) if self._handover in job.handovers else None
        self._trials = FeatureTrials(reporter, job.patience.stall, recorded=role == "learner")
        self._holding: protocol.Load | None = None  # what the present processes have loaded
        self._kills: list[str] = []  # what a learner was doing at each SIGKILL since the last new step
        self._pending: Request[Any] | None = None
        self._gang: Gang | None = None
        self._hosts: list[str] = []  # by rank
        self._replacing: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Begin to start fresh processes, so that their imports overlap with the controller's checks."""
        if self._replacing and not self._replacing.done():
            return
        self._replacing = asyncio.ensure_future(self._start())

    @property
    def count(self) -> int:
        return len(self._hosts)

    async def run_with_restarts(self, load: protocol.Load | None, work: Callable[[], Awaitable[R]]) -> R:
        """Load the learners and do the work. Whenever one is lost, start over with their replacements."""

        async def attempt() -> R:
            if load is not None and load is not self._holding:
                await self._load(load)
                self._holding = load
            return await work()

        while True:
            await self.wait_until_started()
            try:
                return await attempt()
            except LearnerLostError:
                continue

    async def ask(self, build: Callable[[], Request[R]], what: str) -> list[R]:
        """Make the same request of every learner."""
        answers = await self.ask_each(lambda: dict.fromkeys(range(self.count), build()), what)
        return list(answers.values())

    async def ask_each(self, build: Callable[[], Mapping[int, Request[R]]], what: str) -> dict[int, R]:
        """Return the answers by rank. build() is called again after the limits are lowered. Raises LearnerLostError."""
        while True:
            self.raise_if_lost()
            gang = self._gang
            requests = build()
            assert gang
            self._pending = next(iter(requests.values()))
            try:
                answers = await together(self._ask_one(rank, request, what) for rank, request in requests.items())
            except ChildLostError:
                limit = self._launch.patience.startup
                await wait(asyncio.shield(gang.ended), what="their exit", whom="the learners", seconds=limit)
                raise LearnerLostError from None
            except _RefusedError as refused:
                refusal, request = refused.args
                await self._handle_refusal(refusal, request, what)
                if not self._replacing:
                    self._replacing = asyncio.ensure_future(self._start())
                raise LearnerLostError from None
            self._pending = None
            for answer, request in zip(answers, requests.values(), strict=True):
                if isinstance(answer, Refusal):
                    await self._handle_refusal(answer, request, what)  # it raises unless a retry may work
                    break
            else:
                return dict(zip(requests, answers, strict=True))

    def raise_if_lost(self) -> None:
        """Raise LearnerLostError if the learners are being replaced."""
        if self._replacing:
            raise LearnerLostError

    def progressed(self) -> None:
        """Note that the run has finished a new step, so that earlier faults no longer count against it."""
        self._restarts.progressed()
        self._kills.clear()

    async def close(self) -> None:
        if self._replacing:
            self._replacing.cancel()
        if self._gang:
            await self._gang.close()
        await self._launcher.close()

    async def _ask_one(self, rank: int, request: Request[Any], what: str) -> Any:
        assert self._gang
        answer = await self._gang.ranks[rank].ask(request, what=what)
        others_wait = self.count > 1 and not isinstance(request, protocol.Sample | protocol.SampleTurns)
        if isinstance(answer, Refusal) and (others_wait or answer.cause == "feature"):
            raise _RefusedError(answer, request)
        return answer

    async def _start(self) -> None:
        self._holding = None
        if self._gang:
            await self._gang.close()
        sites = await self._launcher.sites()
        self._hosts = [site.host for site in sites]
        self.sparseness = sparseness_for(len(sites), self._launch.patience.stall)
        ranks = []
        for rank, site in enumerate(sites):
            launch = self._launch
            if len(sites) > 1:
                private = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if site.host == LOOPBACK else {}
                environment = {**launch.environment, **private, "HEADWAY_RANK": str(rank)}
                launch = replace(launch, label=f"rank {rank}", environment=environment, sparseness=self.sparseness)
            ranks.append(site.start(launch))
        self._gang = Gang(ranks, self._on_fault)

    def _on_fault(self, fault: Fault) -> None:
        """Begin to replace the learners at once, even if the controller is busy with something else."""
        self._replacing = asyncio.ensure_future(self._replace(fault))

    async def _replace(self, fault: Fault) -> None:
        """Deal with the fault's likely cause, and start new learners."""
        request = self._pending
        self._pending = None
        if isinstance(request, protocol.Join):
            given = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_TRANSPORT)]
            fault = replace(fault, peers=f"{fault.peers}\nTransport settings: {' '.join(given) or 'none'}")
        if fault.killed:
            self._kills.append(fault.doing)
        if isinstance(request, Divisible) and self._looks_like_out_of_memory(fault, request):
            await self._lower(request, str(fault), fault.evidence, boldly=True)
        elif isinstance(request, protocol.TryFeature) and fault.self_inflicted:
            await self._trials.crashed(request.feature, f"the learner {fault.happened} while trying it", fault.evidence)
        else:
            await self._restarts.allow(fault)
        await self._start()

    def _looks_like_out_of_memory(self, fault: Fault, request: Divisible) -> bool:
        """Return whether the kernel said so, or learners keep being killed at one point and lower limits are left."""
        if fault.oom_killed:
            return True
        recent_kills = self._kills[-_KILLS_THAT_MEAN_MEMORY:]
        repeatedly = recent_kills.count(fault.doing) == _KILLS_THAT_MEAN_MEMORY
        return repeatedly and self._lower_limits(request, boldly=True) is not None

    async def wait_until_started(self) -> None:
        """Return once the learners have been started."""
        limit = self._launch.patience.startup + self._config.deadlines.placement  # a backstop
        while replacing := self._replacing:
            await wait(replacing, what="room for the learners", whom="the launcher", seconds=limit)
            if self._replacing is replacing:  # or else the new ones have been lost already
                self._replacing = None

    async def _join(self) -> None:
        """Connect the learners in one process group."""
        hosts = self._hosts
        config = self._config
        ports = await self.ask_each(lambda: {0: protocol.Listen(hosts[0])}, "a port")
        port = ports[0]
        devices = [config.device] * self.count if config.cluster.ray else placing.local_devices(config)
        joins = {
            rank: protocol.Join(
                rank=rank, size=self.count, host=hosts[0], port=port, device=device, neighbours=hosts.count(host)
            )
            for rank, (host, device) in enumerate(zip(hosts, devices, strict=True))
        }
        await self.ask_each(lambda: joins, "a trial collective")

    async def plan(self, load: protocol.Load, shards: int, gpu_bytes: int | None = None) -> protocol.MemoryPlan:
        """Return the first learner's memory plan. No weights are read."""
        request = protocol.PlanMemory(load=self._placed(load), gpu_bytes=gpu_bytes, shards=shards)
        return (await self.ask_each(lambda: {0: request}, "a memory plan"))[0]

    async def must_shard(self, load: protocol.Load) -> bool:
        """Return whether to shard the model: as the settings say, or with "auto" if it does not fit unsharded."""
        cluster = self._config.cluster
        if self.count == 1:
            return False
        if cluster.shard != "auto" or cluster.offload or self._config.quantize:
            return cluster.shard is True or cluster.offload
        plans = await self.ask(lambda: protocol.PlanMemory(load=self._placed(load)), "a memory plan")
        return not all(plan.fits for plan in plans)

    def _placed(self, load: protocol.Load) -> protocol.Load:
        """Add the first learner's device. Several learners each get their own when they join."""
        return replace(load, device=placing.first_device(self._config))

    async def _load(self, request: protocol.Load) -> None:
        """Load the models, run the load check, and settle on limits that suit every learner."""
        if self.count > 1:
            await self._join()
        self.sharded = await self.must_shard(request)
        untried = await self.ask(lambda: replace(self._placed(request), shard=self.sharded), "the model to load")
        self.verdicts = await self._trials.run(untried, self.ask)
        ranks = await self.ask(protocol.Prepare, "the optimizer to be set up")
        earlier = getattr(self, "loaded", None)
        self.loaded = replace(
            ranks[0],
            notices=[notice for rank in ranks for notice in rank.notices],
            limits=tightest([rank.limits for rank in ranks]),
            longest_sequence=min(rank.longest_sequence for rank in ranks),
        )
        limits = self._lowered or self.loaded.limits
        self.limits = replace(limits, sequence_parallel=limits.sequence_parallel and self.count > 1)
        if not earlier or earlier.description != self.loaded.description:
            self._reporter.notice(self.loaded.description)
        for notice in self.loaded.notices:
            self._reporter.warn_once(notice, notice)

    async def _handle_refusal(self, refusal: Refusal, request: Request[Any], what: str) -> None:
        """Leave out the feature or lower the limits, so that another try may work. For any other cause, raise."""
        if refusal.cause == "input":
            logger.debug("the learner refused %s:\n%s", what, refusal.stack.rstrip())
            raise InputError(refusal.message)
        if refusal.cause == "disk":
            raise OSError(f"{refusal.message}, in the learner, while waiting for {what}")
        evidence = {"Stack": refusal.stack}
        if isinstance(request, protocol.TryFeature) and refusal.cause == "feature":
            return await self._trials.crashed(request.feature, refusal.message, evidence)
        if refusal.cause == "memory":
            return await self._lower(
                request, f"The {self._launch.role} ran out of memory, asked for {what}.", evidence, boldly=False
            )
        advice = 'Start again with a lower optimizer.lr; in float16, try dtype = "bfloat16" or "float32".'
        incident = Incident(
            kind="gave-up-numbers", summary=refusal.message, action="Gave up.", advice=advice, evidence=evidence
        )
        raise await self._reporter.giving_up(incident)

    def _lower_limits(self, request: Divisible, boldly: bool) -> Limits | None:
        """Return the next lower limits, or None if there are none.

        With several learners each try costs a restart, so the steps are bigger. Their last resort is sequence
        parallelism.
        """
        several = self.count > 1
        lowered = lower(self.limits, request, shared=self.loaded.shared, boldly=boldly or several)
        can_split = several and self.loaded.shared and isinstance(request, protocol.ComputeLogprobs | protocol.Update)
        if lowered is None and can_split and not self.limits.sequence_parallel:
            return replace(self.limits, sequence_parallel=True)
        return lowered

    async def _lower(self, request: Request[Any], summary: str, evidence: dict[str, str], *, boldly: bool) -> None:
        """Lower the limits after running out of memory, and report that. Give up if they cannot be lowered."""
        incident = Incident(kind="out-of-memory", summary=summary, action="Gave up.", advice=SMALLER, evidence=evidence)
        if not isinstance(request, Divisible):
            if isinstance(request, protocol.GatherWeights) or (self.sharded and request == _FIRST_GATHER):
                advice = 'The whole model does not fit on one device. Use sampler = "vllm".'
            else:
                advice = SMALLER
            raise await self._reporter.giving_up(replace(incident, kind="gave-up-memory", advice=advice))
        lowered = self._lower_limits(request, boldly)
        if lowered is None:
            advice = what_would_fit(request, self.loaded.longest_sequence)
            raise await self._reporter.giving_up(replace(incident, kind="gave-up-memory", advice=advice))
        changed = {name: value for name, value in asdict(lowered).items() if value != getattr(self.limits, name)}
        settings = [f"memory.{name} = {str(x).lower()}" for name, x in changed.items() if name in Memory.model_fields]
        self.limits = lowered
        self._lowered = lowered
        self._reporter.send(Handover(self._handover, asdict(lowered)))
        how = " and ".join(settings) or "nothing kept from sampling"
        action = f"Trying again with {how}; the gradient stays the same."
        advice = "Nothing is needed."
        if settings:
            advice += " To start there next time, put that in your settings."
        await self._reporter.incident(replace(incident, action=action, advice=advice), every_time=True)
