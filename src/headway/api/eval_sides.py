"""Turn what the user names into commands to evaluate: the target, and what it is compared against."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headway.api.running import PathLike, refuse_missing_files, search_path
from headway.api.saved_steps import at_step
from headway.config import settings as schema
from headway.config import unused
from headway.config.command import Command
from headway.config.eval_details import EvalDetails
from headway.config.settings import Settings
from headway.errors import InputError
from headway.store import prompting, reopening
from headway.store.folder import RunFolder

_STEP = re.compile(r"last|best|(step-)?-?\d+")
_SETTINGS_FILES = (".toml", ".yaml", ".yml")
_OF_THE_WEIGHTS = {"model", "tokenizer"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Side:
    """Some weights to evaluate."""

    name: str  # for the user
    command: Command
    settings: Settings  # from which the command's config was made
    folder: RunFolder | None = None  # if they are a run's
    warnings: tuple[str, ...] = ()


def of_target(
    target: PathLike, checkpoint: int | str, overrides: Mapping[str, Any], *, quiet: bool, verbose: bool
) -> Side:
    """Return the side of a run, a settings file or a model. A step with no checkpoint is rebuilt. Raises InputError."""
    given = frozenset(schema.flatten(schema.overlay({}, overrides)))
    folder = RunFolder.existing(os.fspath(target)) if _is_run(target) else None
    file = target if _is_settings_file(target) else None
    if folder:
        settings = reopening.to_evaluate(folder, overrides)
    elif file:
        settings = reopening.file_to_evaluate(Path(file), overrides)
    else:
        settings = schema.overlay({}, {"model": target, **overrides})
    config = reopening.evaluating(settings)
    warnings = unused.in_eval(config, given)
    command = Command(
        name="eval", verbose=verbose, config=config, search_path=search_path(file), given=given, details=EvalDetails()
    )
    if not folder:
        if checkpoint != "last":
            kind = "settings file" if file else "model"
            warnings.append(f"checkpoint has no effect, because {target} is a {kind} and not a run.")
        name = config.model if file else os.fspath(target)
        return Side(name=name, command=command, settings=settings, warnings=tuple(warnings))

    refuse_missing_files(config.functions)  # before a replay, which may take long
    command = at_step(command, folder, checkpoint, quiet=quiet)
    command = replace(command, details=EvalDetails(run=folder.path, record=command.record, own_weights=True))
    name = f"step {command.step}"
    return Side(name=name, command=command, settings=settings, folder=folder, warnings=tuple(warnings))


def of_against(against: int | PathLike, target: Side, *, quiet: bool) -> Side:
    """Return the side of other weights, under the target's prompts, rewards and sampling. Raises InputError."""
    if isinstance(against, bool) or not isinstance(against, int | str | os.PathLike) or against == "":
        raise InputError(f"against should be a step, a run or a model, not {against!r}.")
    if isinstance(against, int) or (isinstance(against, str) and _STEP.fullmatch(against)):
        if not target.folder:
            raise InputError(
                f'against = "{against}" is a step, but {target.name} is not a run. Name the run, as in RUN@{against}.'
            )
        return _of_own_step(against, target, target.folder, quiet=quiet)

    text = os.fspath(against)
    path, at, step = text.rpartition("@")
    if _is_run(text):
        path, step = text, "last"
    elif not (at and _is_run(path)):
        return _of_model(against, target)
    folder = RunFolder.existing(path)
    if target.folder and folder.path.samefile(target.folder.path):
        return _of_own_step(step, target, target.folder, quiet=quiet)
    return _of_other_run(path, folder, step, target, quiet=quiet)


def _of_own_step(step: int | str, target: Side, folder: RunFolder, *, quiet: bool) -> Side:
    command = _at(target.command, folder, step, quiet=quiet)
    name = f"step {command.step}" if command.step else "the starting model"
    return replace(target, name=name, command=command, warnings=())


def _of_other_run(name: str, folder: RunFolder, step: str, target: Side, *, quiet: bool) -> Side:
    settings = reopening.with_weights_of(folder, target.settings)
    command = _at(_for_other_weights(target, settings), folder, step, quiet=quiet)
    differing = prompting.differences(folder, command.config)
    warning = f"{name} was trained with another {' and '.join(differing)}. It gets the same prompts as {target.name}."
    warnings = (warning,) if differing else ()
    return Side(name=f"{name}@{command.step}", command=command, settings=settings, folder=folder, warnings=warnings)


def _of_model(model: PathLike, target: Side) -> Side:
    name = os.fspath(model)
    if _is_settings_file(model):
        raise InputError(f"against takes a step, a run or a model, and {name} is a settings file. Name its model.")
    settings = schema.overlay(target.settings, {"model": model})
    if settings["model"] != target.settings["model"]:
        settings["tokenizer"] = None
    return Side(name=name, command=_for_other_weights(target, settings), settings=settings)


def _for_other_weights(target: Side, settings: Settings) -> Command:
    command = target.command
    return replace(
        command,
        config=reopening.evaluating(settings),
        checkpoint=None,
        step=0,
        record={},
        given=command.given - _OF_THE_WEIGHTS,
        warnings=(),
        details=replace(command.details, own_weights=False),
    )


def _at(command: Command, folder: RunFolder, step: int | str, *, quiet: bool) -> Command:
    """Like `at_step`, but step 0 is the model that the run began with."""
    if str(step).removeprefix("step-") == "0":
        return replace(command, checkpoint=None, step=0, record=folder.record() or {}, warnings=())
    return at_step(command, folder, step, quiet=quiet)


def _is_run(path: PathLike) -> bool:
    return os.path.exists(os.path.join(os.path.expanduser(path), "run.json"))


def _is_settings_file(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(_SETTINGS_FILES) and not os.path.isdir(os.path.expanduser(path))
