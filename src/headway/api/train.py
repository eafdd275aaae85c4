"""`headway.train` and `headway.start`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from headway.api import streams, trl_objects
from headway.api.keywords import Keywords, spelled_out
from headway.api.live_run import LiveRun
from headway.api.running import Execution, PathLike, search_path
from headway.config.command import Command
from headway.config.tables import Deadlines
from headway.events import CallbackNames
from headway.run import Run
from headway.runtime.supervision.callbacks import Callback
from headway.store import inheriting


@spelled_out
def train(
    file: PathLike | None = None,
    /,
    *,
    callbacks: Callback | Sequence[Callback] | None = None,
    quiet: bool = False,
    verbose: bool = False,
    **settings: Unpack[Keywords],
) -> Run:
    """Train a model, or resume the run in `out`, and return the run once it has finished.

    Args:
        file: A TOML or YAML file of settings. Paths in it are relative to its folder.
        callbacks: Functions `f(metrics)`, called in turn after each new step, each in a thread of its own in this
            process. One that returns "stop" finishes the run at that step. One that raises, or outlasts
            `deadlines.callback`, leaves an incident, and training goes on.
        quiet: Print only warnings.
        verbose: Also print a trace of all that the controller does. It cannot be combined with `quiet`.
        **settings: Any setting, such as `model`, `data`, `rewards` or `out`. These override the file. A table is a
            dict or its config class: `lora={"rank": 8}` or `lora=headway.Lora(rank=8)`. `lora` also takes peft's
            `LoraConfig`. `out` defaults to `runs/NAME`, after the settings file or else the running script.

    Returns:
        The `Run`. Its `final` is the folder of the trained adapter or model, and `metrics()` has each step's metrics.

    Raises:
        InputError: A setting, file or function cannot be used as given.
        GaveUpError: Something failed, and recovery did not help. The message names the cause.
        StoppedError: A signal, such as SIGTERM, stopped the run.
        KeyboardInterrupt: Ctrl-C stopped the run.

    The same call resumes the run after any of these.
    """
    execution = _prepare(file, settings, callbacks, quiet=quiet, verbose=verbose, in_background=False)
    execution.result()
    return Run(execution.command.config.out)


@spelled_out
def start(
    file: PathLike | None = None,
    /,
    *,
    callbacks: Callback | Sequence[Callback] | None = None,
    quiet: bool = False,
    verbose: bool = False,
    **settings: Unpack[Keywords],
) -> LiveRun:
    """Start or resume a run as `train` does, but return as soon as the checks have passed and the model is loaded.

    Example:
        with headway.start("run.toml") as run:
            for metrics in run:
                if metrics["reward"] > 0.9:
                    run.stop()
        print(run.final)

    Returns:
        A `Run` that can also be iterated over, for each new step's metrics, and has `stop()` and `wait()`. Leaving the
        `with` block waits for the run to end. An exception in the block interrupts the run, which can be resumed.

    Raises:
        What `train` raises, until training has begun. Later errors are raised by the loop, `stop()`, `wait()` or the
        end of the block.
    """
    return LiveRun(_prepare(file, settings, callbacks, quiet=quiet, verbose=verbose, in_background=True))


def _prepare(
    file: PathLike | None,
    keywords: Mapping[str, Any],
    callbacks: Callback | Sequence[Callback] | None,
    *,
    quiet: bool,
    verbose: bool,
    in_background: bool,
) -> Execution:
    """Turn the arguments of `train` or `start` into a command that is ready to run. Raises InputError."""
    functions = trl_objects.named_callbacks(callbacks)
    settings, warnings = trl_objects.as_settings(keywords)
    settings, answers = streams.kept_here(settings)
    config = inheriting.load(file, settings, _script_name())
    if not functions and config.deadlines.callback != Deadlines().callback:
        warnings.append("deadlines.callback has no effect, because there are no callbacks.")
    details = CallbackNames(tuple(functions), os.getpid()) if functions else None
    command = Command(name="train", verbose=verbose, config=config, search_path=search_path(file), details=details)
    return Execution(
        command, quiet=quiet, warnings=warnings, answers=answers, callbacks=functions, in_background=in_background
    )


def _script_name() -> str:
    script = getattr(sys.modules.get("__main__"), "__file__", "run")
    return Path(script).stem.strip("<>_")
