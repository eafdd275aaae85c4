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
from headway.runtime.process.worker import SPARSENESS
from headway.runtime.waiting import TICK, OverdueError, now, pause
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
    """Starts a process, talks to it over a socket, logs its output, and watches it until it ends."""

    def __init__(self, launch: Launch, on_message: Callable[[object], None] = lambda message: None) -> None:
        self.launch = launch
        self._on_message = on_message
        self._mark = tree.new_mark()
        self._oom_kills = deque([(now(), machine.oom_kills())], maxlen=2)  # the older reading is a few seconds old
        log = launch.folder / "logs" / f"{launch.role}.log" if launch.folder else None
        self._output = Output(log, before_logging=self._receive_secrets)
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
        self.pid = self._popen.pid
        self._process = psutil.Process(self._popen.pid)
        self._monitor = ProgressMonitor(self._process, launch.patience)
        self._channel = LiveChannel(ours, self._handle)
        self._printed_when_asked = 0  # bytes of output before the latest request
        self._asked_at = now()
        self._closing_by: float | None = None
        super().__init__(launch, asyncio.ensure_future(self._watch()))

    def states(self) -> tuple[ProcessState, ...]:
        report = self._monitor.report
        own = ProcessState(self.launch.role, self.pid, report.doing, self._monitor.since, self.launch.label)
        return (own, *report.below)

    @property
    def moved(self) -> float:
        return self._monitor.moved

    @property
    def output(self) -> str:
        return self._output.tail()

    def send(self, message: object) -> None:
        self._channel.send(message)

    def allow(self, seconds: float | None) -> None:
        self._monitor.allow(seconds)

    def excuse(self) -> None:
        self._monitor.hear()

    def _request(self, request: object, seconds: float | None) -> None:
        self._printed_when_asked = self._output.total
        self._asked_at = now()
        self.allow(seconds)
        self.send(request)

    def _hang_up(self, grace: float) -> None:
        self._closing_by = now() + grace
        self._channel.close()

    def _environment(self) -> dict[str, str]:
        environment = {**os.environ, **_QUIET, **self.launch.environment, SPARSENESS: str(self.launch.sparseness)}
        environment[tree.LINEAGE] = f"{environment.get(tree.LINEAGE, '')}.{self._mark}".lstrip(".")
        root = str(Path(__file__).parents[3])  # the folder from which headway was imported
        path = environment.get("PYTHONPATH", "").split(os.pathsep)
        if root not in (*site.getsitepackages(), *path):
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, root]))
        return environment

    def _receive_secrets(self) -> None:
        """Take the messages that came before some output, since one may name a secret that is in it."""
        if not self._channel.closed:
            self._channel.deliver()

    def _handle(self, message: object) -> None:
        if isinstance(message, Heartbeat):
            self.collectives = message.collectives
            self.heard = now()
            return
        if isinstance(message, Secret):
            keep_secret(message.value)
        self._monitor.hear(message if isinstance(message, ProgressReport) else None)
        if not isinstance(message, Answer):
            self._on_message(message)
        elif self._answered(message.value):
            self._monitor.allow(None)

    async def _watch(self) -> Fault | None:
        """Watch the process until it fails or is closed, then kill its tree. Return the fault, if there was one."""
        try:
            fault = self._find_fault()
            while fault is None and self._closing_by is None:
                await pause(TICK * self.launch.sparseness, unless=self._channel.hung_up)
                fault = self._find_fault()
            if self._closing_by is not None or fault is None:
                await self._await_exit(self._closing_by or 0.0)
                return None
            self.ailing = True
            return await self._with_evidence(fault)
        finally:
            await self._reap()

    def _find_fault(self) -> Fault | None:
        exited = self._popen.poll() is not None
        self._channel.deliver()
        if exited or self._channel.closed:
            return self._fault("died")
        last_read_at, _ = self._oom_kills[-1]
        if now() - last_read_at > KILL_SECONDS / 2:  # the count is the whole machine's
            self._oom_kills.append((now(), machine.oom_kills()))
        if self.launch.memory_limit:
            used = tree.memory_over(self._process, self.launch.memory_limit)
            if used:
                return replace(self._fault("memory"), memory=used)
        if self.busy:
            seconds = now() - self._asked_at
            if seconds > self.launch.patience.ceiling:
                return self._fault("endless", seconds)
        trouble = self._monitor.trouble(self._output.total)
        return self._fault(*trouble) if trouble else None

    def _fault(self, kind: Kind, seconds: float = 0.0) -> Fault:
        doing = self._monitor.report.doing
        stopped = tree.is_stopped(self._process)
        return Fault(
            role=self.launch.role,
            pid=self.pid,
            kind=kind,
            doing=doing,
            seconds=seconds,
            stopped=stopped,
            label=self.launch.label,
        )

    async def _with_evidence(self, fault: Fault) -> Fault:
        """Add the process's last output to a fault, and its exit code or, if it has not exited, its stack."""
        if fault.kind == "died":
            await self._await_exit(now() + KILL_SECONDS / 5)
            fault = replace(fault, exit_code=self._popen.poll())
            _, earlier_oom_kills = self._oom_kills[0]
            fault = replace(fault, oom_killed=fault.killed and machine.oom_kills() > earlier_oom_kills)
        output = self._output.tail(self._printed_when_asked)
        stack = await self._stack(fault) if fault.exit_code is None else ""
        return replace(fault, output=output, stack=stack)

    async def _stack(self, fault: Fault) -> str:
        """Return the process's stack. Asking the process itself is quick; py-spy reads one that cannot answer."""
        if not fault.stopped:
            dump = await self._ask_for_stack()
            if dump:
                return dump
        command = take.py_spy_command(self.pid)
        if command is None:
            return "No stack: the process did not answer, and py-spy is not installed."
        try:
            _, dump = await programs.run(command, what="a stack", seconds=_STACK_SECONDS)
        except (OverdueError, OSError) as error:
            return f"No stack: {error}"
        return dump

    async def _ask_for_stack(self) -> str | None:
        """Signal the process to print its threads and coroutines. Return them, or None if it does not."""
        printed_before = self._output.total
        deadline = now() + _STACK_SECONDS / 4
        tree.send([self._process], take.DUMP_SIGNAL)
        while self._output.total == printed_before and now() < deadline:
            await pause(0.01)
        tree.send([self._process], take.TASKS_SIGNAL)
        await pause(0.03)
        printed = self._output.tail(printed_before)
        first_header = printed.lower().find("thread 0x")
        if first_header < 0:
            return None
        line_start = printed.rfind("\n", 0, first_header) + 1
        return printed[line_start:]

    async def _await_exit(self, deadline: float) -> None:
        while self._popen.poll() is None and now() < deadline:
            await pause(0.01)

    async def _reap(self) -> None:
        """Kill the process and all that it started, and close its channel and its output."""
        self._channel.close()
        deadline = now() + KILL_SECONDS
        with contextlib.suppress(asyncio.CancelledError):
            while not tree.kill(tree.family(self._mark, self.pid)) and now() < deadline:
                await pause(0.01)
        self._popen.poll()
        self._output.close()
