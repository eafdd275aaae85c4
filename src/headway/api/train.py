"""`headway.train`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from headway.api import streams
from headway.api.running import PathLike, carry_out, search_path
from headway.config.command import Command
from headway.store import inheriting
from headway.store.run import Run


def train(file: PathLike | None = None, /, *, quiet: bool = False, verbose: bool = False, **settings: Any) -> Run:
    """Train a model, or resume the run in `out`, and return the run once it has finished.

    Args:
        file: A TOML or YAML file of settings. Paths in it are relative to its folder.
        quiet: Print only warnings.
        verbose: Also print a trace of all that the controller does. It cannot be combined with `quiet`.
        **settings: Any setting, such as `model`, `data`, `rewards` or `out`. These override the file. A table is a
            dict or its config class: `lora={"rank": 8}` or `lora=headway.Lora(rank=8)`. `out` defaults to
            `runs/NAME`, after the settings file or else the running script.

    Returns:
        The `Run`. Its `final` is the folder of the trained adapter or model, and `metrics()` has each step's metrics.

    Raises:
        InputError: A setting, file or function cannot be used as given.
        GaveUpError: Something failed, and recovery did not help. The message names the cause.
        StoppedError: A signal, such as SIGTERM, stopped the run.
        KeyboardInterrupt: Ctrl-C stopped the run.

    The same call resumes the run after any of these.
    """
    settings, answers = streams.kept_here(settings)
    config = inheriting.load(file, settings, _script_name())
    command = Command(name="train", verbose=verbose, config=config, search_path=search_path(file))
    carry_out(command, quiet=quiet, answers=answers)
    return Run(config.out)


def _script_name() -> str:
    script = getattr(sys.modules.get("__main__"), "__file__", "run")
    return Path(script).stem.strip("<>_")
