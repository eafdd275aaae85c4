"""What the controller does for `replay`: rebuild a step that has no checkpoint."""

from __future__ import annotations

from dataclasses import replace

from headway.algorithms.advantages import Advantages
from headway.controller import identity, inputs
from headway.controller.checkpoints import CheckpointManager
from headway.controller.commands.context import Context
from headway.controller.loop import learn
from headway.controller.records import RunRecords
from headway.controller.update import PolicyUpdater
from headway.errors import InputError
from headway.events import Outcome
from headway.types import RolloutBatch


async def replay(context: Context) -> Outcome:
    """Learn the journalled steps again, from the checkpoint before the command's step, and save that step."""
    command = context.command
    config = command.config
    reporter = context.reporter
    records = RunRecords(config, reporter)
    await records.open()
    sources = await inputs.find_sources(config, command.pinned)
    identity.require_same_model(command, sources, reporter)
    await context.user_code.start(command.search_path, {}, sources.tokenizer)  # for an advantage of the user's own
    advantages = Advantages(config.algorithm, config.kl, context.user_code.rewards.custom_advantages)
    updater = PolicyUpdater(config, context.learner)
    saver = CheckpointManager(config, records, context.learner, reporter)

    async def journalled(step: int) -> RolloutBatch:
        batch = await records.read_batch(step)
        if batch is None:
            raise InputError(f"Step {step} of the journal is missing, thinned or damaged.")
        return batch

    async def work() -> None:
        state = await saver.restore(up_to=command.step)
        while state.step < command.step:
            reporter.notice(f"Replaying step {state.step + 1} of {command.step} from the journal.")
            state, learned = await learn(await journalled(state.step + 1), state, advantages, updater)
            state = replace(state, metrics=records.compare_replay(state.step, learned))
        await saver.save(state, prune=False)

    tokens = command.record.get("prompt_tokens")  # the same plan for memory gives the same bits
    if not tokens:
        last_batch = await journalled(command.step)
        tokens = max(len(group.task.prompt_ids) for group in last_batch.groups)
    await context.learner.wait_until_started()
    await context.learner.run_with_restarts(inputs.load_for(command, sources, {}, tokens), work)
    return Outcome(0)
