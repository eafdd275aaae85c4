"""The controller's process: carry out one command, and turn however it ends into an Outcome."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import socket
import sys
import traceback
from dataclasses import replace

from headway.config.command import Command
from headway.controller import debug_log, torch_ban
from headway.controller.commands import chat, check, evaluate, export, replay, rescore, train
from headway.controller.commands.context import Context
from headway.controller.streams.opening import Streams
from headway.controller.user_code import UserCode
from headway.errors import HeadwayError
from headway.events import Incident, Job, Outcome
from headway.learner.client import placing
from headway.learner.client.client import LearnerClient
from headway.runtime import waiting
from headway.runtime.process.parent_connection import ParentConnection
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.caller_link import CallerLink
from headway.runtime.supervision.supervisor import stopped_by
from headway.runtime.waiting import OverdueError, offload
from headway.store.folder import RunFolder
from headway.utils.text import scrub, summarize

_COMMANDS = {
    "train": train.train,
    "check": check.check,
    "replay": replay.replay,
    "eval": evaluate.evaluate,
    "export": export.export,
    "rescore": rescore.rescore,
    "chat": chat.chat,
}
_NO_SCORING: dict[str, object] = {"rewards": [], "tools": []}


def main(connection: socket.socket) -> None:
    torch_ban.impose()
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    waiting.run(_serve(connection))


async def _serve(connection: socket.socket) -> None:
    parent: ParentConnection = ParentConnection(connection, "planning", lambda message: caller.hear(message))
    caller = CallerLink(parent.send)
    job = await parent.job()
    outcome = await run(job, caller, parent.stopped)
    parent.conclude(outcome)


async def run(job: Job, caller: CallerLink, stopped: asyncio.Future[int]) -> Outcome:
    """Carry out the job's command, until it ends or `stopped` gives a signal."""
    reporter = Reporter(job.folder, caller.send)
    command: Command = await offload(
        lambda: pickle.loads(job.command), what="the settings", seconds=job.patience.startup
    )
    try:
        context = _context(command, job, reporter, caller)
    except HeadwayError as error:
        return Outcome(error.exit_code, str(error))

    this_task = asyncio.current_task()
    serving = True

    def cancel_if_serving(_: object) -> None:
        if this_task and serving:  # a signal that comes later must not interrupt the clean-up
            this_task.cancel()

    stopped.add_done_callback(cancel_if_serving)
    try:
        with debug_log.shown(reporter) if command.verbose else contextlib.nullcontext():
            outcome = await _carry_out(context)
    except asyncio.CancelledError:
        if not stopped.done():
            raise
        outcome = stopped_by(stopped.result())  # nothing needs saving: the journal has it all
    serving = False
    await context.streams.close()
    await context.user_code.close()
    await context.learner.close()
    return replace(outcome, message=scrub(outcome.message))


def _context(command: Command, job: Job, reporter: Reporter, caller: CallerLink) -> Context:
    """Start what the command needs. Only learning uses more than one learner or Ray, and a replay scores nothing."""
    config = command.config if command.name in ("train", "replay") else command.config.with_one_learner()
    launcher = placing.launcher_for(config, job.folder, reporter)
    scoring = config.model_copy(update=_NO_SCORING) if command.name == "replay" else config
    user_code = UserCode(scoring, reporter, launcher.any_site, placing.first_device(config), restarted=job.restarted)
    cluster = command.config.cluster
    shards = (cluster.learners or 1) if cluster.shard else 1
    learner = LearnerClient(job, config, launcher, reporter)
    if command.name != "rescore":
        learner.start()
    return Context(command, job, learner, user_code, reporter, caller, Streams(command, caller, reporter), shards)


async def _carry_out(context: Context) -> Outcome:
    """Run the command, and turn an expected error into an Outcome. An overdue wait ends the process, for a restart."""
    try:
        return await _COMMANDS[context.command.name](context)
    except OverdueError as error:
        advice = (
            "Check that disk or server. If it is only slow, raise deadlines.stall (deadlines.startup, at the start)."
        )
        incident = Incident(kind="overdue", summary=str(error), action="Restarting the controller.", advice=advice)
        await context.reporter.incident(incident, every_time=True)
        print(error, file=sys.stderr)
        os._exit(1)  # only the end of the process stops the thread that is stuck, and might yet write
    except HeadwayError as error:
        return Outcome(error.exit_code, str(error))
    except OSError as error:
        if folder := context.reporter.folder:
            with contextlib.suppress(OSError, OverdueError):  # make room for the incident
                await offload(RunFolder(folder).remove_scratch, what="the removal of half-written files", seconds=10)
        incident = Incident(
            kind="gave-up-storage",
            summary=f"A file could not be written or read: {summarize(error).removeprefix('OSError: ')}.",
            action="Gave up. Earlier checkpoints and the journal are untouched.",
            advice="Free space or fix the disk, and run the same command to resume.",
            evidence={"Stack": traceback.format_exc()},
        )
        gave_up = await context.reporter.giving_up(incident)
        return Outcome(gave_up.exit_code, str(gave_up))
