"""What the controller does for `eval`."""

from __future__ import annotations

from dataclasses import replace

from headway import content
from headway.config.command import Command
from headway.controller import identity, inputs
from headway.controller.commands.context import Context
from headway.controller.commands.saved import restore, verify
from headway.controller.evaluation import Evaluator
from headway.controller.rollouts import RolloutCollector
from headway.controller.samplers.builtin import BuiltinSampler
from headway.errors import InputError
from headway.events import Metrics, Outcome
from headway.runtime.waiting import offload
from headway.store.journal import Journal
from headway.types import Group


async def evaluate(context: Context) -> Outcome:
    """Score a checkpoint, or else the model itself, on the held-out prompts."""
    command = context.command
    given = await inputs.gather(command, context.user_code, command.pinned, context.reporter, command.record)
    identity.require_same_model(command, given.sources, context.reporter)
    _warn_of_changes(context, given)
    await verify(command)
    rivals = await _first_evaluation(command) if command.config.judge else []

    async def work() -> Metrics:
        await restore(context)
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
