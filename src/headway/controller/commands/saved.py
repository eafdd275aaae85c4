"""Check and load the checkpoint that a command names."""

from __future__ import annotations

import functools

from headway import protocol
from headway.config.command import Command
from headway.controller.commands.context import Context
from headway.errors import InputError
from headway.runtime.waiting import offload
from headway.store import checkpoints


async def verify(command: Command) -> None:
    """Raise InputError if the command's checkpoint does not match its checksums."""
    if path := command.checkpoint:
        check = functools.partial(checkpoints.damage, path)
        if problem := await offload(check, what=f"the check of {path}", seconds=command.config.deadlines.stall):
            raise InputError(f"{path} is damaged: {problem}. Choose another with --checkpoint.")


async def restore(context: Context) -> None:
    if path := context.command.checkpoint:
        await context.learner.ask(lambda: protocol.Restore(path), str(path))
