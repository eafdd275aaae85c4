"""The keeper: restarts the controller, publishes the status, and lets nothing outlive the run."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from headway.errors import HeadwayError
from headway.events import Outcome, ProcessState, ProgressReport
from headway.runtime import waiting
from headway.runtime.process import supervised, tree
from headway.runtime.process.parent_connection import ParentConnection
from headway.runtime.process.supervised import Launch
from headway.runtime.supervision.supervisor import Supervisor
from headway.runtime.waiting import OverdueError, block, offload, pause
from headway.store import status

CONTROLLER = "headway.controller.main"
STOP_SECONDS = 3.0
_DOING = "watching the controller"
_STATUS_SECONDS = 0.5


def main(connection: socket.socket) -> None:
    tree.adopt_orphans()
    try:
        waiting.run(_keep(connection))
    finally:
        _end_descendants()


async def _keep(connection: socket.socket) -> None:
    early: list[object] = []  # what comes right behind the job, before there is a supervisor to pass it on
    pass_down: Callable[[object], None] = early.append
    parent = ParentConnection(connection, _DOING, lambda message: pass_down(message))
    job = await parent.job()

    def relay(message: object) -> None:
        if not isinstance(message, ProgressReport):  # our own progress reports carry the controller's
            parent.send(message)

    launch = Launch(role="controller", module=CONTROLLER, patience=job.patience, folder=job.folder)
    supervisor = Supervisor(launch, job, relay, stop_seconds=STOP_SECONDS)
    pass_down = supervisor.send
    for message in early:
        pass_down(message)
    upkeep = asyncio.ensure_future(_reap_and_write_status(supervisor, job.folder, job.patience.startup))
    parent.hung_up.add_done_callback(lambda _: _end_descendants())  # the caller was killed: kill the rest at once
    try:
        outcome = await supervisor.run(parent.stopped, between=_end_descendants)
    except HeadwayError as error:
        outcome = Outcome(error.exit_code, str(error))
    upkeep.cancel()
    parent.conclude(outcome)


async def _reap_and_write_status(supervisor: Supervisor, folder: Path | None, write_seconds: float) -> None:
    keeper = ProcessState("keeper", os.getpid(), _DOING, time.time())
    while True:
        tree.reap_orphans(spare=supervisor.child.pid if supervisor.child else None)
        if folder:
            with contextlib.suppress(OSError, OverdueError):  # the controller reports a bad disk
                write = functools.partial(status.write, folder, supervisor.state, (keeper, *supervised.states()))
                await offload(write, what="status.json", seconds=write_seconds)
        await pause(_STATUS_SECONDS)


def _end_descendants() -> None:
    def none_left() -> bool:
        tree.reap_orphans(spare=None)
        return tree.kill(tree.descendants(os.getpid()))

    with contextlib.suppress(OverdueError):
        block(none_left, what="their exit", whom="the run's processes", seconds=0.5)
