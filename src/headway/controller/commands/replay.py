"""What the controller does for `replay`: rebuild a step that has no checkpoint."""

from __future__ import annotations

from headway.controller import identity, inputs
from headway.controller.checkpoints import CheckpointManager
from headway.controller.commands.context import Context
from headway.controller.records import RunRecords
from headway.controller.replaying import Replayer
from headway.events import Outcome


async def replay(context: Context) -> Outcome:
    """Learn the journalled steps again, from the checkpoint before the command's step, and save that step."""
    command = context.command
    config = command.config
    reporter = context.reporter
    records = RunRecords(config, reporter)
    await records.open()
    sources = await inputs.find_sources(config, command.pinned)
    identity.require_same_model(command, sources, reporter)
    await context.user_code.start(command.search_path, {}, sources.tokenizer)
    replayer = Replayer(config, records, context.learner, context.user_code, reporter)
    saver = CheckpointManager(config, records, context.learner, reporter)

    async def work() -> None:
        state = await replayer.replay(await saver.restore(up_to=command.step), command.step)
        await saver.save(state, prune=False)

    tokens = await replayer.prompt_tokens(command.record, command.step)
    await context.learner.wait_until_started()
    await context.learner.run_with_restarts(inputs.load_for(command, sources, {}, tokens), work)
    return Outcome(0)
