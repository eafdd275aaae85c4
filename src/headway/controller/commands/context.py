"""What every command is given."""

from __future__ import annotations

from dataclasses import dataclass

from headway.config.command import Command
from headway.controller.streams.opening import Streams
from headway.controller.user_code import UserCode
from headway.events import Job
from headway.learner.client.client import LearnerClient
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.caller_link import CallerLink


@dataclass(frozen=True, slots=True)
class Context:
    """The command, and the controller's clients for the processes that will carry it out."""

    command: Command
    job: Job
    learner: LearnerClient
    user_code: UserCode
    reporter: Reporter
    caller: CallerLink
    streams: Streams
    shards: int  # how many shards training would use, for `check`'s memory plan
