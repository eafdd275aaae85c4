"""A node agent supervises workers on another machine for the controller, for as long as its lease is renewed.

Both ends of the connection are here. Nothing in this module knows of Ray, which only decides where an agent runs.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import socket
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from headway.events import ProcessState, Secret
from headway.runtime import waiting
from headway.runtime.process import tree
from headway.runtime.process.channel import LiveChannel
from headway.runtime.process.child import Child
from headway.runtime.process.faults import ChildLostError, Fault
from headway.runtime.process.supervised import Launch, Supervised
from headway.runtime.waiting import now, offload, pause, together, wait
from headway.utils.text import keep_secret

Verb = Literal["start", "ask", "allow", "excuse", "close", "answer", "ended", "report", "lease", "secret"]


@dataclass(frozen=True, slots=True)
class Message:
    """What passes between the controller and a node agent, in either direction."""

    verb: Verb
    child: int = -1  # the number of the worker that it is about, if any
    detail: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeAgentSettings:
    """What a node agent is told when it is placed."""

    address: tuple[str, int]  # at which the controller listens
    token: bytes  # sent first, since the controller unpickles what follows
    lease: float  # seconds of silence after which each end gives the other up
    workdir: str
    mark: tuple[Path, bytes] | None  # a file of the run folder, and what the controller reads in it
    threads: str | None  # the user's OMP_NUM_THREADS


def serve(settings: NodeAgentSettings) -> str | None:
    """Run a node agent until the controller hangs up or falls silent. Return what is wrong, if it cannot begin."""
    os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1, which would give a learner one core
    if settings.threads:
        os.environ["OMP_NUM_THREADS"] = settings.threads
    return waiting.run(_Server().serve(settings))


class _Server:
    """The node's end: starts workers, relays their requests and answers, and reports on them."""

    async def serve(self, settings: NodeAgentSettings) -> str | None:
        with contextlib.suppress(OSError):
            os.chdir(settings.workdir)
        if settings.mark:
            path, expected = settings.mark
            if not await _file_holds(path, expected, settings.lease):
                return f"does not see the run folder {path.parent}"
        loop = asyncio.get_running_loop()
        connection = socket.socket()
        connection.setblocking(False)
        await wait(
            loop.sock_connect(connection, settings.address),
            what="a line",
            whom="the controller",
            seconds=settings.lease,
        )
        connection.send(settings.token)
        self._children: dict[int, Child] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._renewed = now()
        self._channel = _open_channel(connection, self._handle)
        tree.adopt_orphans()
        while now() - self._renewed < settings.lease and not self._channel.closed:
            self._report()
            await pause(unless=self._channel.hung_up)
        await together(child.close() for child in list(self._children.values()))
        tree.kill(tree.descendants(os.getpid()))
        return None

    def _report(self) -> None:
        """Send, for each worker, the arguments of `_RemoteChild.update`."""
        updates = {
            number: (child.states(), now() - child.moved, now() - child.heard, child.collectives, child.ailing)
            for number, child in self._children.items()
        }
        self._channel.send(Message("report", detail=updates))

    def _pass_on_secret(self, message: object) -> None:
        if isinstance(message, Secret):
            self._channel.send(Message("secret", detail=message.value))

    def _handle(self, message: object) -> None:
        assert isinstance(message, Message)
        self._renewed = now()
        child = self._children.get(message.child)
        if message.verb == "start":
            keep_secret(*message.detail.secrets)
            child = Child(message.detail, self._pass_on_secret)
            self._children[message.child] = child
            child.ended.add_done_callback(lambda ended: self._ended(message.child, ended.result()))
            self._report()
        elif child and message.verb == "ask":
            self._spawn(self._ask(message.child, child, *message.detail))
        elif child and message.verb == "allow":
            child.allow(message.detail)
        elif child and message.verb == "excuse":
            child.excuse()
        elif child and message.verb == "close":
            self._spawn(child.close(message.detail))

    async def _ask(self, number: int, child: Child, request: object, seconds: float | None) -> None:
        with contextlib.suppress(ChildLostError):
            answer = await child.ask(request, what="its answer", seconds=seconds)
            self._channel.send(Message("answer", number, answer))

    def _ended(self, number: int, fault: Fault | None) -> None:
        del self._children[number]
        self._channel.send(Message("ended", number, fault))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class NodeAgent:
    """The controller's end: a site that starts workers on the agent's machine.

    It gives a silent agent up no sooner than that agent would kill its own workers.
    """

    def __init__(self, connection: socket.socket, lease: float) -> None:
        self.host: str = connection.getpeername()[0]
        self._children: dict[int, _RemoteChild] = {}
        self._numbers = itertools.count()
        self._heard = now()
        self._channel = _open_channel(connection, self._handle)
        self.lost = asyncio.ensure_future(self._watch(lease))

    def start(self, launch: Launch) -> Supervised:
        number = next(self._numbers)
        launch = replace(launch, label=f"{launch.label} on {self.host}".strip())

        def tell(verb: Verb, detail: object) -> None:
            self._channel.send(Message(verb, number, detail))

        child = _RemoteChild(launch, tell)
        self._children[number] = child
        self._channel.send(Message("start", number, launch))
        if self.lost.done():
            self._abandon(0.0)
        return child

    def close(self) -> None:
        self._channel.close()

    async def _watch(self, lease: float) -> None:
        """Renew the lease until the agent hangs up or falls silent, then give up its workers."""
        silence = now() - self._heard
        while silence < lease and not self._channel.closed:
            self._channel.send(Message("lease"))
            await pause(unless=self._channel.hung_up)
            silence = now() - self._heard
        self._abandon(0.0 if self._channel.closed else silence)
        self.close()

    def _abandon(self, silence: float) -> None:
        while self._children:
            _, child = self._children.popitem()
            child.cut_off(silence)

    def _handle(self, message: object) -> None:
        assert isinstance(message, Message)
        self._heard = now()
        if message.verb == "report":
            for number in message.detail.keys() & self._children.keys():
                self._children[number].update(*message.detail[number])
        elif message.verb == "secret":
            keep_secret(message.detail)
        elif message.verb == "answer":
            self._children[message.child].hear_answer(message.detail)
        else:  # "ended"
            self._children.pop(message.child).ended.set_result(message.detail)


class _RemoteChild(Supervised):
    """The controller's handle on a worker that a node agent supervises."""

    def __init__(self, launch: Launch, tell: Callable[[Verb, object], None]) -> None:
        super().__init__(launch, asyncio.get_running_loop().create_future())
        self.pid = 0
        self._tell = tell
        self._moved = now()
        self._states: tuple[ProcessState, ...] = (ProcessState(launch.role, 0, "starting", time.time(), launch.label),)

    def update(
        self, states: tuple[ProcessState, ...], still: float, silent: float, collectives: int, ailing: bool
    ) -> None:
        """Take in a report. `still` and `silent` are the seconds since its last progress and its last heartbeat."""
        self._states = states
        self.pid = states[0].pid
        self.collectives = collectives
        self.ailing = ailing
        self._moved = now() - still
        self.heard = now() - silent

    def hear_answer(self, value: object) -> None:
        self._answered(value)

    def cut_off(self, silence: float) -> None:
        launch = self.launch
        doing = self._states[0].doing
        fault = Fault(
            role=launch.role, pid=self.pid, kind="unreachable", doing=doing, seconds=silence, label=launch.label
        )
        self.ended.set_result(fault)

    @property
    def moved(self) -> float:
        return self._moved

    def states(self) -> tuple[ProcessState, ...]:
        return self._states

    def allow(self, seconds: float | None) -> None:
        self._tell("allow", seconds)

    def excuse(self) -> None:
        self._tell("excuse", None)

    def _request(self, request: object, seconds: float | None) -> None:
        self._tell("ask", (request, seconds))

    def _hang_up(self, grace: float) -> None:
        self._tell("close", grace)


async def _file_holds(path: Path, expected: bytes, seconds: float) -> bool:
    with contextlib.suppress(OSError):
        return await offload(path.read_bytes, what=str(path), seconds=seconds) == expected
    return False


def _open_channel(connection: socket.socket, hear: Callable[[object], None]) -> LiveChannel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return LiveChannel(connection, hear)
