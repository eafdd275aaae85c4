"""What the controller does for `export`."""

from __future__ import annotations

import shutil
from pathlib import Path

from headway import protocol
from headway.config.export import ExportDetails
from headway.controller import identity, inputs
from headway.controller.commands.context import Context
from headway.controller.commands.saved import restore, verify
from headway.controller.shipping import hub, model_card
from headway.events import Outcome
from headway.runtime.waiting import offload
from headway.store import exported, files


async def export(context: Context) -> Outcome:
    """Write a checkpoint as a model or an adapter, unless that has been done, and push it if asked to."""
    command = context.command
    details: ExportDetails = command.details
    push = details.push
    patience = command.config.patience
    if push and details.only_reserve:
        await context.learner.close()
        await hub.reserve(push, patience, context.reporter)
        return Outcome(0)

    assert command.target and command.checkpoint
    if await offload(lambda: exported.is_done(command), what=str(command.target), seconds=patience.stall):
        written = f"{command.target} already holds {command.checkpoint.name}"
    else:
        await _write(context, command.target)
        written = f"Exported {command.checkpoint.name} to {command.target}"
    if not push:
        return Outcome(0, written)

    context.reporter.notice(written)
    await context.learner.close()  # an upload may take long, and needs none of its memory
    message = f"Upload step {command.step}, trained with headway"
    url = await hub.upload(push, command.target, message, patience, context.reporter)
    return Outcome(0, f"Pushed to {url}")


async def _write(context: Context, target: Path) -> None:
    """Write the weights and the model card. The target folder appears only once it is complete."""
    command = context.command
    seconds = command.config.deadlines.stall
    sources = await inputs.find_sources(command.config, command.pinned)
    identity.require_same_model(command, sources, context.reporter)
    await verify(command)
    is_adapter = command.config.lora.rank and not command.merge
    if command.details.push and is_adapter and not sources.policy.root.revision:
        text = "The adapter names its base model by a path on this machine, so it will load nowhere else."
        context.reporter.warn_once("local base", f"{text} --merge gives a model that does.")

    async def work() -> None:
        await restore(context)
        scratch = files.scratch_name(target)
        try:
            await context.learner.ask(
                lambda: protocol.Export(scratch, command.merge, command.dtype), "the exported model"
            )
            warnings = await offload(
                lambda: model_card.write(scratch, command, sources), what="the model card", seconds=seconds
            )
            for warning in warnings:
                context.reporter.warn_once(warning, warning)
            await offload(lambda: _commit(scratch, target), what=str(target), seconds=seconds)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    load = protocol.Load(config=command.config, sources=sources, prompt_tokens=1, search_path=[], purpose="export")
    await context.learner.run_with_restarts(load, work)


def _commit(scratch: Path, target: Path) -> None:
    scratch.rename(target)  # refuses a folder that has been filled meanwhile
    files.sync(target.parent)
