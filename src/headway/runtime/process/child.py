"""A supervised process on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import site
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from headway.events import Answer, Heartbeat, ProcessState, ProgressReport, Secret
from headway.runtime.process import programs, tree
from headway.runtime.process.channel import LiveChannel
from headway.runtime.process.faults import Fault, Kind
from headway.runtime.process.output import Output
from headway.runtime.process.progress_monitor import ProgressMonitor
from headway.runtime.process.supervised import KILL_SECONDS, Launch, Supervised
from headway.runtime.waiting import OverdueError, now, pause
from headway.stacks import take
from headway.utils import machine
from headway.utils.text import keep_secret

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DO_NOT_TRACK": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}
_STACK_SECONDS = 1.0


class Child(Supervised):
    def __init__(self, launch: Launch, on_message: Callable[[object], None] = lambda message: None) -> None:
        self.launch, self._on_message, self._mark = launch, on_message, tree.new_mark()
        self._oom_kills = deque([(now(), machine.oom_kills())], maxlen=2)  # the older reading is a few seconds old
        log = launch.folder / "logs" / f"{launch.role}.log" if launch.folder else None
        self._output = Output(log, before_logging=self._hear_secrets)
        ours, theirs = socket.socketpair()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "headway.runtime.process.boot", launch.module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output.writer,
                stderr=self._output.writer,
                pass_fds=(theirs.fileno(), *launch.descriptors),
                env=self._environment(),
                start_new_session=True,
            )
        os.close(self._output.writer)
        self.pid, self._process = self._popen.pid, psutil.Process(self._popen.pid)
        self._vitals = ProgressMonitor(self._process, launch.patience)
        self._channel = LiveChannel(ours, self._hear)
        self._asked_at = 0  # in the output
        self._asked_when = now()
        self._closing_by: float | None = None
        super().__init__(launch, asyncio.ensure_future(self._watch()))

    def states(self) -> tuple[ProcessState, ...]:
        pulse = self._vitals.pulse
        return (
            ProcessState(self.launch.role, self.pid, pulse.doing, self._vitals.since, self.launch.label),
            *pulse.below,
        )

    @property
    def moved(self) -> float:
        return self._vitals.moved

    @property
    def output(self) -> str:
        return self._output.tail()

    def send(self, message: object) -> None:
        self._channel.send(message)

    def allow(self, seconds: float | None) -> None:
        self._vitals.allow(seconds)

    def excuse(self) -> None:
        self._vitals.hear()

    def _request(self, request: object, seconds: float | None) -> None:
        self._asked_at, self._asked_when = self._output.total, now()
        self.allow(seconds)
        self.send(request)

    def _hang_up(self, grace: float) -> None:
        self._closing_by = now() + grace
        self._channel.close()

    def _environment(self) -> dict[str, str]:
        environment = {**os.environ, **_QUIET, **self.launch.environment}
        environment[tree.LINEAGE] = f"{environment.get(tree.LINEAGE, '')}.{self._mark}".lstrip(".")
        root, path = str(Path(__file__).parents[3]), environment.get("PYTHONPATH", "").split(os.pathsep)
        if root not in (*site.getsitepackages(), *path):
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, root]))
        return environment

    def _hear_secrets(self) -> None:
        """Take the messages that came before some output, since one may name a secret that is in it."""
        if not self._channel.closed:
            self._channel.deliver()

    def _hear(self, message: object) -> None:
        if isinstance(message, Heartbeat):
            self.collectives, self.heard = message.collectives, now()
            return
        if isinstance(message, Secret):
            keep_secret(message.value)
        self._vitals.hear(message if isinstance(message, ProgressReport) else None)
        if not isinstance(message, Answer):
            self._on_message(message)
        elif self._answered(message.value):
            self._vitals.allow(None)

    async def _watch(self) -> Fault | None:
        try:
            while (fault := self._examine()) is None and self._closing_by is None:
                await pause(unless=self._channel.hung_up)
            if self._closing_by is not None or fault is None:
                await self._await_exit(self._closing_by or 0.0)
                return None
            self.ailing = True
            return await self._autopsy(fault)
        finally:
            await self._bury()

    def _examine(self) -> Fault | None:
        exited = self._popen.poll() is not None
        self._channel.deliver()
        if exited or self._channel.closed:
            return self._fault("died")
        if now() - self._oom_kills[-1][0] > KILL_SECONDS / 2:  # the count is the whole machine's
            self._oom_kills.append((now(), machine.oom_kills()))
        if self.launch.memory_limit and (used := tree.memory_over(self._process, self.launch.memory_limit)):
            return replace(self._fault("memory"), memory=used)
        if self.busy and (seconds := now() - self._asked_when) > self.launch.patience.ceiling:
            return self._fault("endless", seconds)
        trouble = self._vitals.trouble(self._output.total)
        return self._fault(*trouble) if trouble else None

    def _fault(self, kind: Kind, seconds: float = 0.0) -> Fault:
        doing, stopped = self._vitals.pulse.doing, tree.is_stopped(self._process)
        return Fault(
            role=self.launch.role,
            pid=self.pid,
            kind=kind,
            doing=doing,
            seconds=seconds,
            stopped=stopped,
            label=self.launch.label,
        )

    async def _autopsy(self, fault: Fault) -> Fault:
        if fault.kind == "died":
            await self._await_exit(now() + KILL_SECONDS / 5)
            fault = replace(fault, exit_code=self._popen.poll())
            fault = replace(fault, oom_killed=fault.killed and machine.oom_kills() > self._oom_kills[0][1])
        output = self._output.tail(self._asked_at)
        return replace(fault, output=output, stack="" if fault.exit_code is not None else await self._stack(fault))

    async def _stack(self, fault: Fault) -> str:
        """Ask the process itself, which is quick; py-spy reads one that cannot answer."""
        if not fault.stopped:
            mark, deadline = self._output.total, now() + _STACK_SECONDS / 4
            tree.send([self._process], take.DUMP_SIGNAL)
            while self._output.total == mark and now() < deadline:
                await pause(0.01)
            tree.send([self._process], take.TASKS_SIGNAL)
            await pause(0.03)
            if (start := (dump := self._output.tail(mark)).lower().find("thread 0x")) >= 0:
                return dump[dump.rfind("\n", 0, start) + 1 :]
        if (command := take.py_spy_command(self.pid)) is None:
            return "No stack: the process did not answer, and py-spy is not installed."
        try:
            return (await programs.run(command, what="a stack", seconds=_STACK_SECONDS))[1]
        except (OverdueError, OSError) as error:
            return f"No stack: {error}"

    async def _await_exit(self, deadline: float) -> None:
        while self._popen.poll() is None and now() < deadline:
            await pause(0.01)

    async def _bury(self) -> None:
        self._channel.close()
        deadline = now() + KILL_SECONDS
        with contextlib.suppress(asyncio.CancelledError):
            while not tree.kill(tree.family(self._mark, self.pid)) and now() < deadline:
                await pause(0.01)
        self._popen.poll()
        self._output.close()
