"""What the controller does for `train`: decide whether to start, resume or refuse, and then run the loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from headway.config import unused
from headway.controller import data_edits, forking, identity, inputs, resuming
from headway.controller.commands.context import Context
from headway.controller.loop import TrainingLoop
from headway.controller.records import RunRecords
from headway.controller.samplers.backend import InferenceBackend
from headway.controller.samplers.builtin import BuiltinSampler
from headway.controller.stopping import Stopper
from headway.controller.teachers import teacher as teachers
from headway.errors import InputError
from headway.events import Handover, Outcome
from headway.learner.client import placing
from headway.trackers import following

_RECORD = "record"  # the name of the Handover that holds what this command began with


async def train(context: Context) -> Outcome:
    """Start or resume the run in `out`, and train it to its last step."""
    config = context.command.config
    user_code = context.user_code
    reporter = context.reporter
    following.require_clients(config)
    records = RunRecords(config, reporter)
    folder = records.folder
    settings = resuming.settings_of(config)
    earlier = None  # the run.json of a run that is already in the folder
    if await records.open():
        earlier = await records.on_disk(folder.record, "run.json")
    changes = resuming.Changes()
    if earlier:
        changes = resuming.changes(await records.on_disk(folder.settings, "config.toml"), settings)
        if changes.refused:
            raise resuming.refusal(folder.path, changes.refused)

    parent = None
    if earlier:
        await records.on_disk(lambda: forking.require_same_origin(records, config), "the parent run")
    elif config.fork:
        parent = await records.on_disk(lambda: forking.Parent.of(config), "the parent run")

    await context.learner.wait_until_started()
    pinned = earlier["revisions"] if earlier else {}
    given = await (parent.gather(context) if parent else inputs.gather(context, pinned, earlier))
    record = identity.record_of(given, user_code.code.fingerprint)
    if parent:
        parent.require_same_models(given, record)
    _require_same_inputs_after_restart(context, given, record)
    records.before_writing = functools.partial(folder.write_settings, settings, record)
    trackers = following.following(config, reporter, lambda: records.log.last)
    stopper = Stopper(context.command, records, context.caller, reporter)
    if not earlier:
        await records.start_afresh(parent.origin if parent else None)
        if parent:
            await forking.begin(context, records, parent, given, record)
    elif finished := await _resume(context, records, given, earlier, record, changes, stopper):
        async with trackers:
            return finished

    async with trackers, contextlib.AsyncExitStack() as stack:
        sampler: InferenceBackend = BuiltinSampler(context.learner, given)
        if config.sampler.name == "vllm":
            from headway.controller.samplers.vllm import VllmSampler

            sampler = await stack.enter_async_context(
                VllmSampler(context.learner, given, reporter, restarted=context.job.restarted)
            )
        teacher = await stack.enter_async_context(teachers.opened(given, context.job, reporter))
        loop = TrainingLoop(given, records, context.learner, sampler, user_code, teacher, stopper, reporter)
        last = await context.learner.run_with_restarts(given.load, loop.train)
    ending = f"Finished {last} {'steps' if last > 1 else 'step'}"
    if last < given.steps:
        ending = f"Stopped at step {last} of {given.steps}, because {stopper.reason}"
    return Outcome(0, f"{ending}. The result is in {folder.final.path}")


def warn_of_unused_settings(context: Context, given: inputs.Inputs) -> None:
    config = given.config
    learners = config.cluster.learners or 0
    if not learners and not config.cluster.ray:
        learners = len(placing.local_devices(config))
    for warning in unused.in_training(config, learners=learners, adapter_rank=given.sources.policy.rank):
        context.reporter.warn_once(warning, warning)
    if names := given.prompted_otherwise:
        context.reporter.warn_once(
            "prompted",
            f"{config.model} was trained with another {' and '.join(names)} than this run has, so it will be given "
            "prompts unlike those that it learned from. Copy that from its config.toml, unless you mean to change it.",
        )


def _require_same_inputs_after_restart(context: Context, given: inputs.Inputs, record: Mapping[str, Any]) -> None:
    """Raise InputError if a restarted controller, which reads everything afresh, finds other models or rewards.

    On the command's first start, hand over the record to compare with, and warn of unused settings.
    """
    began = context.job.handovers.get(_RECORD)
    if began is None:
        context.reporter.send(Handover(_RECORD, record))
        warn_of_unused_settings(context, given)
        return
    models, files = identity.changed_files(began, given.sources)
    changed = identity.changed_rewards(began, record, context.user_code.code)
    changed += [f"{name} has changed" for name in (*models, *files)]
    if changed:
        raise InputError(
            f"The controller had to restart, and since the command began {' and '.join(changed)}. No step was "
            "sampled with the change. Undo it, or keep it if you meant it, and run the same command."
        )


async def _resume(
    context: Context,
    records: RunRecords,
    given: inputs.Inputs,
    earlier: Mapping[str, Any],
    record: Mapping[str, Any],
    changes: resuming.Changes,
    stopper: Stopper,
) -> Outcome | None:
    """Say what differs from the run in the folder. Return an outcome if nothing is left to do. Raises InputError."""
    folder = records.folder
    reporter = context.reporter
    done = await records.steps_done()
    models, files = identity.changed_files(earlier, given.sources)
    clashes = resuming.clashes(earlier, record) + [f"{setting} is not the same" for setting in models]
    if clashes:
        raise resuming.refusal(folder.path, list(dict.fromkeys(clashes)))
    if given.steps < done:
        raise InputError(
            f"steps is {given.steps}, but {folder.path} has done {done}. Raise it, or choose another `out`."
        )

    rewards = identity.changed_rewards(earlier, record, context.user_code.code)
    different = changes.to_the_result + rewards + [f"the model's {name} has changed" for name in files]
    different += data_edits.describe_edit(data_edits.DataRecord.of(earlier), given.data)
    stopped_early = given.steps > done and await stopper.stops_early()
    over = given.steps == done or stopped_early
    limit = "`early_stop.patience`" if stopped_early else "`steps`"
    if over and different:
        raise InputError(
            f"{folder.path} has already done its {done} steps, but not like this: {'; '.join(different)}. "
            f"Choose another `out` for a new run, or raise {limit} to go on from this one with the change."
        )
    if over and await records.on_disk(folder.final.step, str(folder.final.path)) == done:
        if changes.operational:
            reporter.warn_once("changes", f"No step is left, so this has no effect: {'; '.join(changes.operational)}.")
        ending = f"Already finished at step {done}; a larger {limit} extends it"
        if stopped_early:
            ending += f". It stopped because {stopper.reason}"
        return Outcome(0, f"{ending}. The result is in {folder.final.path}")

    await records.require_a_way_back()
    notice = f"Resuming after step {done}."
    if changes.operational:
        notice += f" {'; '.join(changes.operational)}."
    reporter.notice(notice)
    if different:
        text = f"From here on the run is not as it began: {'; '.join(different)}. The steps that it has are kept."
        reporter.warn_once("changes", text)
    for runner in context.user_code.rewards.runners:
        runner.proven = not rewards
    return None
