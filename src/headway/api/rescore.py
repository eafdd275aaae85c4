"""`headway rescore`."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headway.api.running import PathLike, carry_out, search_path
from headway.config import settings as schema
from headway.config.command import Command
from headway.config.config import Config
from headway.config.settings import Settings
from headway.controller.rescoring.request import Rescoring, Selection
from headway.errors import InputError
from headway.store import incident_inputs
from headway.store.folder import RunFolder
from headway.store.settings import restored

# The settings, or whole tables, that bear on a score. The first kind bear only on the processes that compute it.
_OF_WORKERS = (
    "user_code", "recovery.patience", "recovery.restarts", "deadlines.reward", "deadlines.judge",
    "deadlines.outage", "deadlines.stall", "deadlines.startup", "deadlines.ceiling",
)  # fmt: skip
_OF_SCORES = (
    "rewards", "judge", "model", "tokenizer", "trust_remote_code", "algorithm.overlong_penalty",
    "algorithm.overlong_buffer", "recovery.failed_score", "sandbox",
)  # fmt: skip
_AS_SAMPLED = ("system_prompt", "chat_template", "sampling.stop", "sampling.max_new_tokens")  # cannot be changed now


def rescore(
    run: PathLike,
    selection: Selection,
    settings: Mapping[str, Any],
    *,
    debug: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> dict[str, Any]:
    """Score a run's episodes again, with `settings` laid over its own, and return how the scores differ.

    It loads no policy, and writes nothing to the run. With `debug`, the rewards run in this process.
    """
    folder = RunFolder.existing(os.fspath(run))
    given = schema.overlay({}, settings)
    paths = search_path()
    if selection.incident:
        if selection != Selection(incident=selection.incident):
            raise InputError("--incident names the replies to score. Remove --steps, --group, --row and --held-out.")
        call = incident_inputs.read(folder.path, selection.incident)
        selection = replace(selection, held_out=call.held_out)
        failed = [reward for reward in call.settings["rewards"] if reward["name"] == call.reward]
        stored = {name: value for name, value in call.settings.items() if name != "judge"} | {"rewards": failed}
        paths = list(dict.fromkeys([*paths, *call.search_path]))
    elif folder.record() is None:
        raise InputError(f"{folder.path} has no episodes. A failed reward's incident says how to replay its input.")
    else:
        stored = folder.settings()

    names = list(schema.flatten(given))
    _refuse_unknown(given)
    asks_judge = any(name.partition(".")[0] == "judge" and name != "judge.weight" for name in names)
    if asks_judge and debug:
        raise InputError("--debug runs reward functions, and asks no judge. Remove it, or the judge's settings.")
    config = _config(folder, stored, given, asks_judge=asks_judge)
    kept = {} if selection.incident else _kept(stored, given, asks_judge=asks_judge)
    data = given.get("data")
    if selection.held_out and "eval.data" in names:
        data = given["eval"]["data"]

    details = Rescoring(run=folder.path, selection=selection, stored=stored, data=data, kept=kept)
    record = folder.record() or {}
    command = Command(name="rescore", config=config, search_path=paths, verbose=verbose, record=record, details=details)
    warnings = _unused(names, selection, debug=debug, verbose=verbose)
    if "judge" in kept:
        warnings.append("The judge is not asked again, and keeps its journalled scores. To ask it, give --judge.model.")
    if debug:
        from headway.api.rescore_debug import rescore_here

        return rescore_here(command, warnings)
    return dict(carry_out(command, quiet=quiet, warnings=warnings))


def _refuse_unknown(given: Settings) -> None:
    """Raise InputError for a misspelt setting, even if it would have no effect. Validation names those first."""
    known = {name for name, _ in schema.fields()}
    tables = {name for name, info in schema.fields() if schema.table_of(info)} | {""}
    if any(name not in known and name.rpartition(".")[0] in tables for name in schema.flatten(given)):
        schema.validate(given)


def _config(folder: RunFolder, stored: Settings, given: Settings, *, asks_judge: bool) -> Config:
    """Return the settings to score with. They name no tool, agent or loss, since none of those is run."""
    own = _only(stored, (*_OF_WORKERS, *_OF_SCORES, *_AS_SAMPLED))
    replaced = {name for name, value in given.items() if name == "rewards" or not isinstance(value, dict)}
    own = {name: value for name, value in own.items() if name not in replaced}
    if not asks_judge:
        own.pop("judge", None)
    base = restored(own) | {"data": "<none>", "out": str(folder.path), "device": _device(stored)}
    chosen = _only(given, (*_OF_WORKERS, *_OF_SCORES, "device"))
    if not asks_judge:
        chosen.pop("judge", None)
    settings = schema.overlay(base, chosen)
    if not (settings.get("rewards") or asks_judge):
        raise InputError(f"{folder.path} has no reward function to run again. Give one with --rewards FILE.py:NAME.")
    return schema.validate(settings)


def _device(stored: Settings) -> str:
    """Return the device of a reward model that names none. The run's GPU may not be on this machine."""
    return "cpu" if stored["device"] == "cpu" else "auto"


def _kept(stored: Settings, given: Settings, *, asks_judge: bool) -> dict[str, float]:
    """Return the weights of the run's rewards that are taken from the journal."""
    kept = {}
    weight = schema.flatten(given).get("judge.weight")
    if stored.get("judge") and not asks_judge:
        kept["judge"] = stored["judge"]["weight"] if weight is None else _weight(weight)
    elif weight is not None and not asks_judge:
        raise InputError("The run has no judge for judge.weight to weigh. Remove it, or give the whole judge.")
    if stored.get("agent"):
        kept["agent"] = 1.0
    elif stored.get("gym"):
        kept["gym"] = 1.0
    elif stored.get("environment") or stored.get("environments"):
        kept["environment"] = 1.0
    return kept


def _weight(given: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(float(given)):
            return float(given)
    raise InputError(f"judge.weight should be a number, not {given!r}.")


def _only(settings: Mapping[str, Any], names: tuple[str, ...]) -> Settings:
    """Return those of the settings that are named. A name may be that of a whole table."""
    found: Settings = {}
    for name in names:
        table, _, key = name.partition(".")
        if not key and table in settings:
            found[table] = settings[table]
        elif isinstance(settings.get(table), dict) and key in settings[table]:
            found.setdefault(table, {})[key] = settings[table][key]
    return found


def _unused(names: list[str], selection: Selection, *, debug: bool, verbose: bool) -> list[str]:
    """Return a warning for the given settings that do nothing here."""

    def among(listed: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in listed or name.partition(".")[0] in listed]

    useful = among((*_OF_WORKERS, *_OF_SCORES, "device", "data", "eval.data" if selection.held_out else "data"))
    reasons = {"rescore neither samples nor trains": [name for name in names if name not in useful]}
    if debug:
        reasons["--debug starts no workers"] = among(_OF_WORKERS) + (["--verbose"] if verbose else [])
    return [
        f"{', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no effect, because {why}."
        for why, unused in reasons.items()
        if unused
    ]
