"""Ray places a post for each learner, and does nothing else: it notices a lost node far too slowly for us."""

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
from headway.runtime.launch.node_agent import NodeAgent, Posting
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, now, offload, pause, take_call
from headway.utils.text import duration, summarize

T = TypeVar("T")

_TOKEN_BYTES = 32
_CONNECT_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class _Placed:
    token: bytes
    task: Any  # Ray's reference to the post's result
    outcome: Any  # a future of that result
    post: NodeAgent | None = None


class RayLauncher:
    def __init__(self, config: Config, folder: Path | None, reporter: Reporter) -> None:
        if importlib.util.find_spec("ray") is None:
            raise InputError("cluster.ray needs Ray. Install it with `pip install ray`.")
        self._config, self._folder, self._reporter = config, folder, reporter
        self._placed: list[_Placed] = []
        self._callers: dict[socket.socket, float] = {}  # connections that have not yet shown a token
        self._listener: socket.socket | None = None
        self._wanted, self._resource, self._turn = 0, "CPU", itertools.count()

    async def sites(self) -> list[Site]:
        first = self._listener is None
        if first:
            await self._connect()
        await self._withdraw([placed for placed in self._placed if placed.post and placed.post.lost.done()])
        for _ in range(self._wanted - len(self._placed)):
            token = secrets.token_bytes(_TOKEN_BYTES)
            task = await self._ray(functools.partial(self._submit, token), "a task")
            self._placed.append(_Placed(token, task, task.future()))
        began = now()
        while len(self._posts) < self._wanted and now() - began < self._config.deadlines.placement:
            if now() - began > 10:
                self._reporter.warn_once(f"placing {began}", f"Waiting for Ray. {await self._shortfall()}")
            self._admit()
            self._check_tasks()
            await pause(0.1)
        if len(self._posts) < self._wanted:
            await self._settle_for_fewer(first)
        return sorted(self._posts, key=lambda site: site.host)

    def any_site(self) -> Site:
        return posts[next(self._turn) % len(posts)] if (posts := self._posts) else LocalSite()

    async def close(self) -> None:
        """Ray frees whatever this process asked for when it exits, however it exits."""
        for site in self._posts:
            site.close()

    @property
    def _posts(self) -> list[NodeAgent]:
        return [placed.post for placed in self._placed if placed.post and not placed.post.lost.done()]

    async def _ray(self, work: Callable[[Any], T], what: str) -> T:
        def call() -> T:
            import ray

            return work(ray)

        return await offload(call, what=what, whom="Ray", seconds=_CONNECT_SECONDS)

    async def _connect(self) -> None:
        cluster, quiet = self._config.cluster, {"log_to_driver": False, "logging_level": "error"}
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            await self._ray(lambda ray: ray.init(address=cluster.ray, **quiet), "a connection")
        except Exception as error:
            raise InputError(f'cluster.ray: no Ray cluster answers at "{cluster.ray}". {summarize(error)}') from None
        nodes = [node["Resources"] for node in await self._ray(lambda ray: ray.nodes(), "its nodes") if node["Alive"]]
        gpus, device = sum(int(node.get("GPU", 0)) for node in nodes), self._config.device
        self._resource = "GPU" if device.startswith("cuda") or (gpus and device == "auto") else "CPU"
        self._wanted = cluster.learners or (self._resource == "GPU" and gpus) or 1
        if self._wanted > (total := sum(have := [int(node.get(self._resource, 0)) for node in nodes])):
            raise InputError(
                f"{self._wanted} learners need {self._wanted} {self._resource}s, and the Ray cluster has {total} "
                f"(by node: {', '.join(map(str, have))}). Lower cluster.learners, or add nodes."
            )
        host = await self._ray(lambda ray: ray.util.get_node_ip_address(), "this node's address")
        self._listener = socket.create_server((host, 0), backlog=1024)

    def _submit(self, token: bytes, ray: Any) -> Any:
        assert self._listener
        lock = self._folder and self._folder / "lock"
        posting = Posting(
            address=self._listener.getsockname(),
            token=token,
            lease=self._config.deadlines.stall,
            workdir=os.getcwd(),
            mark=(lock, lock.read_bytes()) if lock else None,
            threads=os.environ.get("OMP_NUM_THREADS"),
        )

        def headway_post() -> tuple[str, str | None]:
            return ray.util.get_node_ip_address(), node_agent.serve(posting)

        needs = {"num_gpus": 1, "num_cpus": 0} if self._resource == "GPU" else {"num_cpus": 1}
        return ray.remote(max_calls=1, max_retries=0, **needs)(headway_post).remote()

    def _admit(self) -> None:
        assert self._listener
        while caller := take_call(self._listener):
            self._callers[caller] = now()
        for caller, since in list(self._callers.items()):
            token = b""
            with contextlib.suppress(OSError):
                token = caller.recv(_TOKEN_BYTES, socket.MSG_DONTWAIT)
            if placed := next((p for p in self._placed if not p.post and secrets.compare_digest(p.token, token)), None):
                placed.post = NodeAgent(caller, self._config.deadlines.stall)
            elif token or now() - since > self._config.deadlines.stall:
                caller.close()
            else:
                continue
            del self._callers[caller]

    def _check_tasks(self) -> None:
        """Raise for a post that has ended without ever calling us, unless its node was lost."""
        for future in [placed.outcome for placed in self._placed if not placed.post and placed.outcome.done()]:
            if error := future.exception():
                if hasattr(error, "cause"):  # our code raised it, or could not be imported
                    cause = summarize(error.cause)
                    raise InputError(
                        f"A worker could not start on Ray ({cause}). Install the same headway on every node."
                    )
            elif problem := future.result()[1]:
                raise InputError(f"The node {future.result()[0]} {problem}. Put `out` on storage that all nodes share.")

    async def _withdraw(self, leaving: list[_Placed]) -> None:
        for placed in leaving:
            self._placed.remove(placed)
            with contextlib.suppress(OverdueError):
                await self._ray(lambda ray, task=placed.task: ray.cancel(task, force=True), "a cancellation")  # type: ignore[misc]

    async def _shortfall(self) -> str:
        name = self._resource
        total, free = await self._ray(lambda ray: (ray.cluster_resources(), ray.available_resources()), "its resources")
        return (
            f"{len(self._posts)} of {self._wanted} learners are placed. The cluster counts {total.get(name, 0):.0f} "
            f"{name}s, of which {free.get(name, 0):.0f} are free; the rest are held by other jobs or cannot be reached."
        )

    async def _settle_for_fewer(self, first: bool) -> None:
        config, have = self._config, len(self._posts)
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
        await self._withdraw([placed for placed in self._placed if not placed.post])
        self._wanted = have
