"""Place a node agent for each learner with Ray. Ray does nothing else: it notices a lost node far too slowly for us."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from headway.config.config import Config
from headway.errors import InputError
from headway.events import Incident
from headway.runtime.launch import node_agent
from headway.runtime.launch.launcher import LocalSite, Site
from headway.runtime.launch.node_agent import NodeAgent, NodeAgentSettings
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, accept_if_waiting, now, offload, pause
from headway.utils.text import duration, summarize

T = TypeVar("T")

_TOKEN_BYTES = 32
_CONNECT_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class _Placement:
    """A Ray task that runs a node agent. `agent` is set once that has connected and shown its token."""

    token: bytes
    task: Any  # Ray's reference to the agent's result
    outcome: Any  # a future of that result
    agent: NodeAgent | None = None


class RayLauncher:
    """Runs each learner on a node of a Ray cluster, under a node agent that connects back to the controller."""

    def __init__(self, config: Config, folder: Path | None, reporter: Reporter) -> None:
        if importlib.util.find_spec("ray") is None:
            raise InputError("cluster.ray needs Ray. Install it with `pip install ray`.")
        self._config = config
        self._folder = folder
        self._reporter = reporter
        self._placements: list[_Placement] = []
        self._unidentified: dict[socket.socket, float] = {}  # connections that have not yet shown a token
        self._listener: socket.socket | None = None
        self._wanted = 0
        self._resource = "CPU"
        self._turn = itertools.count()

    async def sites(self) -> list[Site]:
        first = self._listener is None
        if first:
            await self._connect()
        lost = [placement for placement in self._placements if placement.agent and placement.agent.lost.done()]
        await self._withdraw(lost)
        for _ in range(self._wanted - len(self._placements)):
            token = secrets.token_bytes(_TOKEN_BYTES)
            task = await self._ray(functools.partial(self._submit, token), "a task")
            self._placements.append(_Placement(token, task, task.future()))
        began = now()
        while len(self._agents) < self._wanted and now() - began < self._config.deadlines.placement:
            if now() - began > 10:
                self._reporter.warn_once(f"placing {began}", f"Waiting for Ray. {await self._shortfall()}")
            self._admit()
            self._check_tasks()
            await pause(0.1)
        if len(self._agents) < self._wanted:
            await self._settle_for_fewer(first)
        return sorted(self._agents, key=lambda site: site.host)

    def any_site(self) -> Site:
        agents = self._agents
        if not agents:
            return LocalSite()
        return agents[next(self._turn) % len(agents)]

    async def close(self) -> None:
        """Ray frees whatever this process asked for when it exits, however it exits."""
        for site in self._agents:
            site.close()

    @property
    def _agents(self) -> list[NodeAgent]:
        agents = [placement.agent for placement in self._placements if placement.agent]
        return [agent for agent in agents if not agent.lost.done()]

    async def _ray(self, work: Callable[[Any], T], what: str) -> T:
        """Call work(ray) in a thread, under a deadline."""

        def call() -> T:
            import ray

            return work(ray)

        return await offload(call, what=what, whom="Ray", seconds=_CONNECT_SECONDS)

    async def _connect(self) -> None:
        cluster = self._config.cluster
        quiet = {"log_to_driver": False, "logging_level": "error"}
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            await self._ray(lambda ray: ray.init(address=cluster.ray, **quiet), "a connection")
        except Exception as error:
            raise InputError(f'cluster.ray: no Ray cluster answers at "{cluster.ray}". {summarize(error)}') from None
        nodes = await self._ray(lambda ray: ray.nodes(), "its nodes")
        self._decide_needs([node["Resources"] for node in nodes if node["Alive"]])
        host = await self._ray(lambda ray: ray.util.get_node_ip_address(), "this node's address")
        self._listener = socket.create_server((host, 0), backlog=1024)

    def _decide_needs(self, node_resources: list[dict[str, float]]) -> None:
        """Choose what a learner runs on, and how many there are. Raises InputError if the cluster has too little."""
        gpus = sum(int(resources.get("GPU", 0)) for resources in node_resources)
        device = self._config.device
        on_gpus = device.startswith("cuda") or (gpus and device == "auto")
        self._resource = "GPU" if on_gpus else "CPU"
        default_learners = gpus if on_gpus and gpus else 1
        self._wanted = self._config.cluster.learners or default_learners
        by_node = [int(resources.get(self._resource, 0)) for resources in node_resources]
        total = sum(by_node)
        if self._wanted > total:
            raise InputError(
                f"{self._wanted} learners need {self._wanted} {self._resource}s, and the Ray cluster has {total} "
                f"(by node: {', '.join(map(str, by_node))}). Lower cluster.learners, or add nodes."
            )

    def _submit(self, token: bytes, ray: Any) -> Any:
        assert self._listener
        lock = self._folder / "lock" if self._folder else None
        settings = NodeAgentSettings(
            address=self._listener.getsockname(),
            token=token,
            lease=self._config.deadlines.stall,
            workdir=os.getcwd(),
            mark=(lock, lock.read_bytes()) if lock else None,
            threads=os.environ.get("OMP_NUM_THREADS"),
        )

        def headway_post() -> tuple[str, str | None]:
            return ray.util.get_node_ip_address(), node_agent.serve(settings)

        needs = {"num_gpus": 1, "num_cpus": 0} if self._resource == "GPU" else {"num_cpus": 1}
        return ray.remote(max_calls=1, max_retries=0, **needs)(headway_post).remote()

    def _admit(self) -> None:
        """Accept new connections. Keep each that shows a token of ours, and close those that are wrong or late."""
        assert self._listener
        while connection := accept_if_waiting(self._listener):
            self._unidentified[connection] = now()
        for connection, since in list(self._unidentified.items()):
            token = b""
            with contextlib.suppress(OSError):
                token = connection.recv(_TOKEN_BYTES, socket.MSG_DONTWAIT)
            placement = self._placement_awaiting(token)
            if placement:
                placement.agent = NodeAgent(connection, self._config.deadlines.stall)
            elif token or now() - since > self._config.deadlines.stall:
                connection.close()
            else:
                continue
            del self._unidentified[connection]

    def _placement_awaiting(self, token: bytes) -> _Placement | None:
        for placement in self._placements:
            if not placement.agent and secrets.compare_digest(placement.token, token):
                return placement
        return None

    def _check_tasks(self) -> None:
        """Raise for an agent that has ended without ever connecting, unless its node was lost."""
        for placement in self._placements:
            if placement.agent or not placement.outcome.done():
                continue
            error = placement.outcome.exception()
            if not error:
                node, problem = placement.outcome.result()
                if problem:
                    raise InputError(f"The node {node} {problem}. Put `out` on storage that all nodes share.")
            elif hasattr(error, "cause"):  # our code raised it, or could not be imported
                cause = summarize(error.cause)
                advice = "Install the same headway on every node."
                if isinstance(error.cause, OSError | OverdueError):
                    advice = "Check that every node can reach this one, and the run folder."
                raise InputError(f"A worker could not start on Ray ({cause}). {advice}")

    async def _withdraw(self, leaving: list[_Placement]) -> None:
        for placement in leaving:
            self._placements.remove(placement)
            with contextlib.suppress(OverdueError):
                await self._ray(lambda ray, task=placement.task: ray.cancel(task, force=True), "a cancellation")  # type: ignore[misc]

    async def _shortfall(self) -> str:
        name = self._resource
        total, free = await self._ray(lambda ray: (ray.cluster_resources(), ray.available_resources()), "its resources")
        return (
            f"{len(self._agents)} of {self._wanted} learners are placed. The cluster counts {total.get(name, 0):.0f} "
            f"{name}s, of which {free.get(name, 0):.0f} are free; the rest are held by other jobs or cannot be reached."
        )

    async def _settle_for_fewer(self, first: bool) -> None:
        """Carry on with the agents that are placed. Raises GaveUpError at the first placement, or with too few."""
        config = self._config
        have = len(self._agents)
        enough = not first and have >= config.cluster.min_learners
        incident = Incident(
            kind="fewer-learners" if enough else "gave-up-placement",
            summary=f"After {duration(config.deadlines.placement)} (deadlines.placement), {await self._shortfall()}",
            action=f"Carrying on with {have}." if enough else "Gave up.",
            advice="`ray status` shows who holds what. Free or add nodes, or lower cluster.learners, and resume.",
        )
        if not enough:
            raise await self._reporter.giving_up(incident)
        await self._reporter.incident(incident, every_time=True)
        await self._withdraw([placement for placement in self._placements if not placement.agent])
        self._wanted = have
