"""What the controller does for `export`."""

from __future__ import annotations

import shutil
from pathlib import Path

from headway import protocol
from headway.controller import identity, inputs
from headway.controller.commands.context import Context
from headway.controller.commands.saved import restore, verify
from headway.events import Outcome
from headway.runtime.waiting import offload
from headway.store import files


async def export(context: Context) -> Outcome:
    """Write a checkpoint as a model or an adapter. The target folder appears only once it is complete."""
    command = context.command
    target = command.target
    assert target and command.checkpoint
    sources = await inputs.find_sources(command.config, command.pinned)
    identity.require_same_model(command, sources, context.reporter)
    await verify(command)

    async def work() -> None:
        await restore(context)
        scratch = files.scratch_name(target)
        try:
            await context.learner.ask(
                lambda: protocol.Export(scratch, command.merge, command.dtype), "the exported model"
            )
            await offload(lambda: _commit(scratch, target), what=str(target), seconds=command.config.deadlines.stall)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    load = protocol.Load(config=command.config, sources=sources, prompt_tokens=1, search_path=[], purpose="export")
    await context.learner.run_with_restarts(load, work)
    return Outcome(0, f"Exported {command.checkpoint.name} to {target}")


def _commit(scratch: Path, target: Path) -> None:
    scratch.rename(target)  # refuses a folder that has been filled meanwhile
    files.sync(target.parent)
