"""Give a new run the weights, optimizer and place in the data that another run had at one of its steps.

The parent is only read, so it may still be training. With its first checkpoint the fork needs the parent no more.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headway import protocol
from headway.algorithms.pass_rates import PassRates
from headway.algorithms.statistics import RunningMoments
from headway.config import settings as schema
from headway.config import unused
from headway.config.config import Config
from headway.controller import identity, inputs, resuming
from headway.controller.commands.context import Context
from headway.controller.data_edits import DataRecord
from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.replaying import Replayer
from headway.controller.state import TrainingState
from headway.controller.user_code import UserCode
from headway.errors import InputError
from headway.runtime.launch.launcher import LocalSite
from headway.store import checkpoints, fork, metrics, reopening
from headway.store.checkpoints import Checkpoints
from headway.store.choosing import choose
from headway.store.folder import RunFolder
from headway.store.fork import Origin
from headway.types import DataCursor

_PLACES = ("device", "cluster", "deadlines", "recovery", "trust_remote_code")  # of a replay: the fork's own


@dataclass(frozen=True, slots=True)
class Parent:
    """The run that is forked, and the step."""

    origin: Origin
    record: Mapping[str, Any]  # its run.json
    warnings: list[str]

    @classmethod
    def of(cls, config: Config) -> Parent:
        """Read the run that `fork` names, and check that its checkpoints suit these settings. Raises InputError."""
        path, which = fork.parse(str(config.fork))
        folder = RunFolder.existing(path)
        settings = folder.settings()
        step, warnings = 0, []
        if which != "0":
            choice = choose(folder.path, which, elsewhere=True)
            step, warnings = choice.step, choice.warnings
        elif (grandparent := fork.origin_of(folder.path)) and grandparent.step:
            raise InputError(f"{path} begins at step {grandparent.step}. For step 0, fork {grandparent.run}.")
        _require_same_shape(settings, config, path)
        return cls(
            Origin(folder.path, step, which, _line_of(folder.path, step), settings), folder.record() or {}, warnings
        )

    async def gather(self, context: Context) -> Inputs:
        """Return the fork's inputs: the parent's hub commits, and for the same data its order and held-out share."""
        return await inputs.gather(context, self.record["revisions"], self.record, parent=self.origin.run)

    def require_same_models(self, given: Inputs, record: Mapping[str, Any]) -> None:
        """Raise InputError unless the fork has its parent's models, and steps left to do."""
        origin = self.origin
        models, _ = identity.changed_files(self.record, replace(given.sources, teacher=None))
        if record["identity"]["tokenizer"] != self.record["identity"]["tokenizer"]:
            models.append("tokenizer")
        if models:
            raise _misfit(origin.run, [f"{name} is not the same" for name in models])
        if record["identity"]["data"] != self.record["identity"]["data"] and not given.config.steps:
            raise InputError(
                f"The fork has other data than {origin.run}, so epochs cannot be counted on from step {origin.step}. "
                "Set `steps`."
            )
        if given.steps <= origin.step:
            raise InputError(
                f"A fork counts on from its parent's step {origin.step}, and this one would end at step {given.steps}. "
                "Raise `steps`."
            )

    def describe(self, context: Context, record: Mapping[str, Any]) -> str:
        """Return the origin, and what the fork will learn under that its parent did not."""
        changes = resuming.changes(self.origin.settings, resuming.settings_of(context.command.config))
        code = identity.changed_rewards(self.record, record, context.user_code.code)
        differences = [*resuming.clashes(self.record, record), *code, *changes.refused, *changes.to_the_result]
        if context.streams.unlike_the_parents:
            differences.append("data is not the same")
        return f"{self.origin.run} at step {self.origin.step}: {'; '.join(differences) or 'nothing has changed'}."


async def begin(
    context: Context, records: RunRecords, parent: Parent, given: Inputs, record: Mapping[str, Any]
) -> None:
    """Write a fork's first checkpoint."""
    origin, reporter, store = parent.origin, context.reporter, records.checkpoints
    for warning in (*parent.warnings, *_held_out_warnings(parent, record)):
        reporter.warn_once(warning, warning)
    reporter.notice(f"Forked from {parent.describe(context, record)}")
    if not origin.step:
        return

    def copy_newest() -> tuple[Path | None, TrainingState]:
        """Take a copy at once, since a parent that is still training may prune its own."""
        theirs = Checkpoints(origin.run)
        for step in reversed(theirs.steps()):
            if step <= origin.step and (copy := store.copy_of(theirs.path(step), origin.step)):
                return copy, TrainingState.from_stored(checkpoints.state_of(copy))
        return None, TrainingState(kl_coef=origin.settings["kl"]["coef"])

    scratch, state = await records.write(copy_newest, "the copy of the parent's checkpoint")
    if scratch and state.step == origin.step:
        checksums = await records.on_disk(functools.partial(checkpoints.checksums_of, scratch), str(scratch))
    else:
        state, scratch, checksums = await _rebuild(context, records, parent, given, scratch, state)
    stored = _adapted(state, context, parent, record).stored()
    await records.write(
        functools.partial(store.commit, scratch, origin.step, checksums, stored), "the first checkpoint"
    )


def require_same_origin(records: RunRecords, config: Config) -> None:
    """Raise InputError if a run that is being resumed was not forked as the settings say. Its parent may have moved."""
    origin = records.origin
    if not (origin or config.fork):
        return
    same = bool(origin and config.fork)
    if origin and config.fork:
        path, which = fork.parse(config.fork)
        line = _line_of(path, origin.step)
        same_run = path == origin.run or (line == origin.line if line else path.name == origin.run.name)
        same = same_run and which in (origin.which, str(origin.step))
    if not same:
        was = f"{origin.run}@{origin.step}" if origin else "not set"
        raise resuming.refusal(records.folder.path, [f"fork was {was} and is now {config.fork or 'not set'}"])


async def _rebuild(
    context: Context, records: RunRecords, parent: Parent, given: Inputs, saved: Path | None, start: TrainingState
) -> tuple[TrainingState, Path, dict[str, int]]:
    """Replay the parent's journal under its settings, on the fork's learners, and save into a scratch folder."""
    origin, learner, reporter = parent.origin, context.learner, context.reporter
    config = await records.on_disk(lambda: _replay_settings(origin.run, given.config), "the parent's settings")
    user_code = UserCode(
        config.model_copy(update={"rewards": [], "tools": []}), reporter, LocalSite, "cpu", restarted=False
    )
    replayer = Replayer(config, RunRecords(config, reporter), learner, user_code, reporter)

    async def work() -> tuple[TrainingState, Path, dict[str, int]]:
        if saved:
            await learner.ask(lambda: protocol.Restore(saved), str(saved))
        state = await replayer.replay(start, origin.step)
        scratch = await records.write(lambda: records.checkpoints.begin(origin.step), "a new folder")
        by_rank = await learner.ask(lambda: protocol.Save(scratch), f"the checkpoint of step {origin.step}")
        return state, scratch, {file: crc for own in by_rank for file, crc in own.items()}

    try:
        await user_code.start(context.command.search_path, {}, given.sources.tokenizer)
        command = replace(context.command, config=config, record=parent.record)
        tokens = await replayer.prompt_tokens(parent.record, origin.step)
        result = await learner.run_with_restarts(inputs.load_for(command, given.sources, {}, tokens), work)
    except InputError as error:
        raise InputError(f"{origin.run}@{origin.step} has no checkpoint, and could not be rebuilt. {error}") from None
    finally:
        await user_code.close()
    learner.start()  # fresh ones, for the fork's own settings
    return result


def _replay_settings(run: Path, own: Config) -> Config:
    stored = reopening.of_weights(RunFolder(run), {})
    config = schema.validate(stored)
    critic = config.critic and own.critic and config.critic.model_copy(update={"device": own.critic.device})
    return config.model_copy(update={name: getattr(own, name) for name in _PLACES} | {"critic": critic})


def _adapted(state: TrainingState, context: Context, parent: Parent, record: Mapping[str, Any]) -> TrainingState:
    """Return the parent's state, less what it had worked out for data, rewards or a KL that the fork has replaced."""
    config = context.command.config
    was, now = parent.record["identity"], record["identity"]
    if was["data"] != now["data"] or context.streams.unlike_the_parents:
        context.reporter.notice("The data is not the parent's, so the fork takes it from its beginning.")
        state = replace(state, cursor=DataCursor())
    if was["rewards"] != now["rewards"] or identity.changed_rewards(parent.record, record, context.user_code.code):
        state = replace(state, reward_moments=RunningMoments(), pass_rates=PassRates())
    earlier_kl = parent.origin.settings["kl"]
    if config.kl.coef != earlier_kl["coef"] or not earlier_kl.get("target"):
        state = replace(state, kl_coef=config.kl.coef)
    return replace(state, metrics={"step": state.step})


def _require_same_shape(stored: Mapping[str, Any], config: Config, run: Path) -> None:
    now = resuming.settings_of(config)
    problems = resuming.changes(_shape_of(stored), _shape_of(now)).refused
    critics = {("critic" in each, "model" in each.get("critic", {})) for each in (stored, now)}
    if len(critics) > 1:
        problems.append("the critic is not the same")
    if (stored["algorithm"]["name"] == "sft") != config.algorithm.supervised:
        problems.append("only one of the two is supervised")
    if problems:
        raise _misfit(run, problems)


def _shape_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings on which a checkpoint's tensors depend, beside the models."""
    shape = {name: settings[name] for name in (*unused.SHAPE, "quantize") if name in settings}
    return shape | {"images": {"train_encoder": settings.get("images", {}).get("train_encoder", False)}}


def _misfit(run: Path, problems: list[str]) -> InputError:
    return InputError(
        f"A fork goes on with the weights and optimizer of {run}, which these settings do not fit: "
        f'{"; ".join(problems)}. Change that back, or instead of `fork` start a new run with model = "{run}".'
    )


def _held_out_warnings(parent: Parent, record: Mapping[str, Any]) -> list[str]:
    was, now = DataRecord.of(parent.record), DataRecord.of(record)
    if was.digest != now.digest or not was.held_out or (now.held_out and now.held_out.below >= was.held_out.below):
        return []
    return ["The fork trains on prompts that its parent held out (eval.share), so do not compare the two on those."]


def _line_of(run: Path, step: int) -> dict[str, Any]:
    return next((line for line in metrics.read(run) if line["step"] == step), {})
