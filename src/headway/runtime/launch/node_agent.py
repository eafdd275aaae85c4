"""A post supervises workers on another machine for the controller, for as long as its lease is renewed.

Both ends of the line are here. Nothing in this module knows of Ray, which only decides where a post runs.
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
class Note:
    verb: Verb
    child: int = -1
    detail: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Posting:
    """What a post is told when it is placed."""

    address: tuple[str, int]
    token: bytes  # sent first, since the controller unpickles what follows
    lease: float
    workdir: str
    mark: tuple[Path, bytes] | None  # a file of the run folder, and what the controller reads in it
    threads: str | None  # the user's OMP_NUM_THREADS


def serve(posting: Posting) -> str | None:
    """Run a post until the controller hangs up or falls silent. Return what is wrong, if it cannot begin."""
    os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1, which would give a learner one core
    if posting.threads:
        os.environ["OMP_NUM_THREADS"] = posting.threads
    return waiting.run(_Server().serve(posting))


class _Server:
    async def serve(self, posting: Posting) -> str | None:
        with contextlib.suppress(OSError):
            os.chdir(posting.workdir)
        if mark := posting.mark:
            with contextlib.suppress(OSError):
                if await offload(mark[0].read_bytes, what=str(mark[0]), seconds=posting.lease) == mark[1]:
                    mark = None
            if mark:
                return f"does not see the run folder {mark[0].parent}"
        loop, connection = asyncio.get_running_loop(), socket.socket()
        connection.setblocking(False)
        await wait(
            loop.sock_connect(connection, posting.address), what="a line", whom="the controller", seconds=posting.lease
        )
        connection.send(posting.token)
        self._children: dict[int, Child] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._renewed, self._line = now(), _line(connection, self._hear)
        tree.adopt_orphans()
        while now() - self._renewed < posting.lease and not self._line.closed:
            self._report()
            await pause(unless=self._line.hung_up)
        await together(child.close() for child in list(self._children.values()))
        tree.kill(tree.descendants(os.getpid()))
        return None

    def _report(self) -> None:
        ages = {
            n: (c.states(), now() - c.moved, now() - c.heard, c.collectives, c.ailing)
            for n, c in self._children.items()
        }
        self._line.send(Note("report", detail=ages))

    def _pass_on_secret(self, message: object) -> None:
        if isinstance(message, Secret):
            self._line.send(Note("secret", detail=message.value))

    def _hear(self, note: object) -> None:
        assert isinstance(note, Note)
        self._renewed, child = now(), self._children.get(note.child)
        if note.verb == "start":
            keep_secret(*note.detail.secrets)
            self._children[note.child] = Child(note.detail, self._pass_on_secret)
            self._children[note.child].ended.add_done_callback(lambda ended: self._ended(note.child, ended.result()))
            self._report()
        elif child and note.verb == "ask":
            self._spawn(self._ask(note.child, child, *note.detail))
        elif child and note.verb == "allow":
            child.allow(note.detail)
        elif child and note.verb == "excuse":
            child.excuse()
        elif child and note.verb == "close":
            self._spawn(child.close(note.detail))

    async def _ask(self, number: int, child: Child, request: object, seconds: float | None) -> None:
        with contextlib.suppress(ChildLostError):
            self._line.send(Note("answer", number, await child.ask(request, what="its answer", seconds=seconds)))

    def _ended(self, number: int, fault: Fault | None) -> None:
        del self._children[number]
        self._line.send(Note("ended", number, fault))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)


class NodeAgent:
    """The controller's end. It gives a silent post up no sooner than that post would kill its own workers."""

    def __init__(self, connection: socket.socket, lease: float) -> None:
        self.host: str = connection.getpeername()[0]
        self._children: dict[int, _FarChild] = {}
        self._numbers, self._heard, self._line = itertools.count(), now(), _line(connection, self._hear)
        self.lost = asyncio.ensure_future(self._watch(lease))

    def start(self, launch: Launch) -> Supervised:
        number, launch = next(self._numbers), replace(launch, label=f"{launch.label} on {self.host}".strip())
        child = self._children[number] = _FarChild(
            launch, lambda verb, detail: self._line.send(Note(verb, number, detail))
        )
        self._line.send(Note("start", number, launch))
        if self.lost.done():
            self._abandon(0.0)
        return child

    def close(self) -> None:
        self._line.close()

    async def _watch(self, lease: float) -> None:
        while (silence := now() - self._heard) < lease and not self._line.closed:
            self._line.send(Note("lease"))
            await pause(unless=self._line.hung_up)
        self._abandon(0.0 if self._line.closed else silence)
        self.close()

    def _abandon(self, silence: float) -> None:
        while self._children:
            self._children.popitem()[1].cut_off(silence)

    def _hear(self, note: object) -> None:
        assert isinstance(note, Note)
        self._heard = now()
        if note.verb == "report":
            for number in note.detail.keys() & self._children.keys():
                self._children[number].update(*note.detail[number])
        elif note.verb == "secret":
            keep_secret(note.detail)
        elif note.verb == "answer":
            self._children[note.child].hear_answer(note.detail)
        else:
            self._children.pop(note.child).ended.set_result(note.detail)


class _FarChild(Supervised):
    def __init__(self, launch: Launch, tell: Callable[[Verb, object], None]) -> None:
        super().__init__(launch, asyncio.get_running_loop().create_future())
        self.pid, self._tell, self._moved = 0, tell, now()
        self._states: tuple[ProcessState, ...] = (ProcessState(launch.role, 0, "starting", time.time(), launch.label),)

    def update(
        self, states: tuple[ProcessState, ...], still: float, silent: float, collectives: int, ailing: bool
    ) -> None:
        self._states, self.pid, self.collectives, self.ailing = states, states[0].pid, collectives, ailing
        self._moved, self.heard = now() - still, now() - silent

    def hear_answer(self, value: object) -> None:
        self._answered(value)

    def cut_off(self, silence: float) -> None:
        launch, doing = self.launch, self._states[0].doing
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


def _line(connection: socket.socket, hear: Callable[[object], None]) -> LiveChannel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return LiveChannel(connection, hear)
