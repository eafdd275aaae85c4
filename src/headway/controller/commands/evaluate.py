"""What the controller does for `eval`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headway import content
from headway.config.command import Command
from headway.config.eval_details import EvalDetails
from headway.config.evaluation import SOURCES
from headway.controller import eval_identity, identity, inputs
from headway.controller.commands.context import Context
from headway.controller.commands.saved import restore, verify
from headway.controller.evaluation import Evaluation, Evaluator
from headway.controller.rollouts.collector import RolloutCollector
from headway.controller.samplers.builtin import BuiltinSampler
from headway.errors import InputError
from headway.events import Outcome
from headway.runtime.waiting import OverdueError, offload
from headway.store.evaluations import EvalRecord, Evaluations
from headway.store.journal import Journal
from headway.store.reopening import MULTI_TURN
from headway.types import Group
from headway.utils.text import scrub, summarize

_CHOOSE_ROWS = {"data", "eval.limit", *(f"eval.{key}" for key in SOURCES)}


async def evaluate(context: Context) -> Outcome:
    """Score a checkpoint, or else the model itself, on the held-out prompts. The result is an EvalRecord."""
    command = context.command
    details: EvalDetails = command.details
    reporter = context.reporter
    stall = command.config.deadlines.stall
    given = await inputs.gather(context, _pinned(command, details), details.record)
    identity.require_same_model(command, given.sources, reporter)
    if details.own_weights:
        _warn_of_changes(context, given)
    _warn_of_skipped_rows(context, given)
    await verify(command)

    code = context.user_code.code.fingerprint
    record = await offload(lambda: eval_identity.blank_record(given, code, details), what="its hashes", seconds=stall)
    store = Evaluations(details.run) if details.run else None
    if store and details.may_reuse:
        kept = await offload(lambda: store.find(record.key), what="the kept evaluations", seconds=stall)
        if kept and eval_identity.is_repeatable(given, kept):
            reporter.notice(f"Using {store.path(kept)}, which has the same weights, prompts, reward code and settings.")
            return Outcome(0, result=kept)

    evaluation = await _measure(context, given, details)
    record = replace(record, time=time.time(), result=_result_of(evaluation, command))
    if store:
        await _keep(context, store, record)
    return Outcome(0, result=record)


async def _measure(context: Context, given: inputs.Inputs, details: EvalDetails) -> Evaluation:
    command = context.command
    rivals = await _first_evaluation(command, details) if command.config.judge else []

    async def work() -> Evaluation:
        await restore(context)
        collector = RolloutCollector(given, BuiltinSampler(context.learner, given), context.user_code)
        evaluation = await Evaluator(given, collector, context.learner, context.reporter).evaluate(command.step, rivals)
        if all(group.failed == len(group.scores) for group in evaluation.groups):
            raise await context.user_code.rewards.give_up("every episode failed")
        return evaluation

    load = replace(given.load, purpose="eval-checkpoint" if command.checkpoint else "eval-model")
    return await context.learner.run_with_restarts(load, work)


def _result_of(evaluation: Evaluation, command: Command) -> dict[str, Any]:
    """Return what `headway.evaluate` does."""
    settings = command.config.eval
    assert settings
    sampling = settings.sampling(command.config.sampling)
    summary = evaluation.summary
    scored = {"checkpoint": str(command.checkpoint), "step": command.step} if command.checkpoint else {}
    losses = {f"loss/{name}": loss for name, loss in evaluation.losses.items()}
    if summary is None:
        return {**scored, **evaluation.measured, **losses, "replies": []}
    return {
        **scored,
        **evaluation.measured,
        **losses,
        "samples": settings.samples,
        "temperature": sampling.temperature if sampling else 0.0,
        "solved_at": summary.solved_at,
        "by": settings.by,
        "overall": summary.overall,
        "sets": summary.sets,
        "advice": summary.advice(),
        "replies": [_replies_to(group) for group in evaluation.groups],
    }


def _replies_to(group: Group) -> dict[str, Any]:
    """Return a prompt with its first reply, and with all its replies under `samples`."""
    task = group.task
    return {
        "prompt": content.replacing_pictures(task.prompt, str),
        "reply": group.texts[0],
        "reward": group.scores[0].total,
        "set": task.eval_set,
        "row": task.row,
        "samples": [
            {"reply": text, "reward": score.total, "failure": score.failure and scrub(score.failure)}
            for text, score in zip(group.texts, group.scores, strict=True)
        ],
    }


async def _keep(context: Context, store: Evaluations, record: EvalRecord) -> None:
    """Write the record to the run folder. If that cannot be done, the result is still to be returned."""
    path = store.path(record)
    seconds = context.command.config.deadlines.stall
    try:
        await offload(lambda: store.write(record), what=f"the write of {path}", seconds=seconds)
    except (OSError, OverdueError) as error:
        text = f"The result is not kept, since {path.parent} cannot be written to ({summarize(error)})."
        context.reporter.warn_once("keep", f"{text} To keep it, send the output of --json to a file.")
    else:
        context.reporter.notice(f"The result is kept in {path}")


def _pinned(command: Command, details: EvalDetails) -> Mapping[str, str]:
    """Return the hub commits to use: those that the weights were trained on, but the run's own reward models."""
    of_run = details.record.get("revisions", {})
    scorers = {name for reward in command.config.rewards for name in (reward.model, reward.tokenizer)}
    of_weights = {name: commit for name, commit in command.pinned.items() if name not in scorers}
    if command.config.model in command.pinned:  # it may be a reward model's tokenizer too
        of_weights[command.config.model] = command.pinned[command.config.model]
    return {**of_run, **of_weights}


async def _first_evaluation(command: Command, details: EvalDetails) -> list[Group]:
    """Return the groups of the run's first evaluation, for a judge to compare with. Raises InputError."""
    groups: list[Group] = []
    if details.run:
        read = Journal(details.run).first_evaluation
        groups = await offload(read, what="the first evaluation", seconds=command.config.deadlines.stall)
    if not groups:
        raise InputError("A judge's scores are relative, so it can evaluate only a run that has held-out data.")
    return groups


def _warn_of_skipped_rows(context: Context, given: inputs.Inputs) -> None:
    for name, loader in given.held_out.loaders.items():
        if loader.first_skipped is not None:
            example = loader.rows.where(loader.first_skipped)
            context.reporter.warn_once(f"skipped {name}", given.renderer.skipping(example))


def _warn_of_changes(context: Context, given: inputs.Inputs) -> None:
    """Warn if this score cannot be compared with the run's own, for a reason that the user has not chosen."""
    command = context.command
    if not command.record:
        return
    overridden = {name.partition(".")[0] for name in command.given}
    record = identity.record_of(given, context.user_code.code.fingerprint)
    changed = []
    if not overridden & {"rewards", *MULTI_TURN}:
        changed += identity.changed_rewards(command.record, record, context.user_code.code)
    chose_rows = command.given & _CHOOSE_ROWS
    if not chose_rows and record["identity"]["eval.data"] != command.record["identity"]["eval.data"]:
        changed.append("the held-out data has changed")
    if changed:
        text = f"Since the run was trained, {' and '.join(changed)}. This score may not compare with the run's own."
        context.reporter.warn_once("changed", text)
