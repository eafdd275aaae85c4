"""What the controller does with a run's saved steps: `replay` up to one, `eval` it and `export` it."""

from __future__ import annotations

import functools
import shutil
from dataclasses import replace
from pathlib import Path

from headway import content, protocol
from headway.algorithms.advantages import Advantages
from headway.config.command import Command
from headway.controller import identity, inputs
from headway.controller.checkpoints import CheckpointManager
from headway.controller.commands.context import Context
from headway.controller.evaluation import Evaluator
from headway.controller.loop import learn
from headway.controller.records import RunRecords
from headway.controller.rollouts import RolloutCollector
from headway.controller.samplers.builtin import BuiltinSampler
from headway.controller.update import PolicyUpdater
from headway.errors import InputError
from headway.events import Metrics, Outcome
from headway.runtime.waiting import offload
from headway.store import checkpoints, files
from headway.store.journal import Journal
from headway.types import Group, RolloutBatch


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


async def evaluate(context: Context) -> Outcome:
    """Score a checkpoint, or else the model itself, on the held-out prompts."""
    command = context.command
    given = await inputs.gather(command, context.user_code, command.pinned, context.reporter, command.record)
    identity.require_same_model(command, given.sources, context.reporter)
    _warn_of_changes(context, given)
    await _verify(command)
    rivals = await _first_evaluation(command) if command.config.judge else []

    async def work() -> Metrics:
        await _restore(context)
        collector = RolloutCollector(given, BuiltinSampler(context.learner, given), context.user_code)
        groups, measured = await Evaluator(given, collector).evaluate(command.step, rivals)
        if all(group.failed for group in groups):
            raise await context.user_code.rewards.give_up("every episode failed")
        completions = [
            {
                "prompt": content.replacing_pictures(group.task.prompt, str),
                "reply": group.texts[0],
                "reward": group.scores[0].total,
            }
            for group in groups
        ]
        scored = {"checkpoint": str(command.checkpoint), "step": command.step} if command.checkpoint else {}
        return scored | measured | {"replies": completions}

    load = replace(given.load, purpose="eval-checkpoint" if command.checkpoint else "eval-model")
    return Outcome(0, result=await context.learner.run_with_restarts(load, work))


async def export(context: Context) -> Outcome:
    """Write a checkpoint as a model or an adapter. The target folder appears only once it is complete."""
    command = context.command
    target = command.target
    assert target and command.checkpoint
    sources = await inputs.find_sources(command.config, command.pinned)
    identity.require_same_model(command, sources, context.reporter)
    await _verify(command)

    async def work() -> None:
        await _restore(context)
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


async def _first_evaluation(command: Command) -> list[Group]:
    """Return the groups of the run's first evaluation, for a judge to compare with. Raises InputError."""
    groups: list[Group] = []
    if command.checkpoint:
        read = Journal(command.checkpoint.parents[1]).first_evaluation
        groups = await offload(read, what="the first evaluation", seconds=command.config.deadlines.stall)
    if not groups:
        raise InputError("A judge's scores are relative, so it can evaluate only a run that has held-out data.")
    return groups


def _warn_of_changes(context: Context, given: inputs.Inputs) -> None:
    """Warn if this score cannot be compared with the run's own, for a reason that the user has not chosen."""
    command = context.command
    if not command.record:
        return
    overridden = {name.partition(".")[0] for name in command.given}
    record = identity.record_of(given, context.user_code.code.fingerprint)
    changed = []
    if not overridden & {"rewards", "tools", "mcp", "agent", "environment", "environments"}:
        changed += identity.changed_rewards(command.record, record, context.user_code.code)
    chose_data = overridden & {"data", "eval"}
    if not chose_data and record["identity"]["eval.data"] != command.record["identity"]["eval.data"]:
        changed.append("the held-out data has changed")
    if changed:
        text = f"Since the run was trained, {' and '.join(changed)}. This score may not compare with the run's own."
        context.reporter.warn_once("changed", text)


def _commit(scratch: Path, target: Path) -> None:
    scratch.rename(target)  # refuses a folder that has been filled meanwhile
    files.sync(target.parent)


async def _verify(command: Command) -> None:
    """Raise InputError if the command's checkpoint does not match its checksums."""
    if path := command.checkpoint:
        check = functools.partial(checkpoints.damage, path)
        if problem := await offload(check, what=f"the check of {path}", seconds=command.config.deadlines.stall):
            raise InputError(f"{path} is damaged: {problem}. Choose another with --checkpoint.")


async def _restore(context: Context) -> None:
    if path := context.command.checkpoint:
        await context.learner.ask(lambda: protocol.Restore(path), str(path))
