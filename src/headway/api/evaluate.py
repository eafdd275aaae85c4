"""`headway.evaluate`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from headway.api.running import PathLike, carry_out, refuse_missing_files, search_path
from headway.api.saved_steps import at_step
from headway.config import settings as schema
from headway.config import unused
from headway.config.command import Command
from headway.store import reopening
from headway.store.folder import RunFolder


def evaluate(
    target: PathLike, /, *, checkpoint: int | str = "last", quiet: bool = False, verbose: bool = False, **settings: Any
) -> dict[str, Any]:
    """Score one greedy completion of each held-out prompt, from a run's checkpoint or from a model.

    Args:
        target: A run's folder, which brings its own settings and held-out data. Or a model or an adapter, which
            needs the settings `data` and `rewards`.
        checkpoint: The step of a run to score: "last", "best" (by the run's own evaluations) or a number. A step
            that has no checkpoint is first rebuilt from the journal. For a model it has no effect.
        quiet: Print only warnings. Progress and warnings go to standard error.
        verbose: Also print a trace of all that the controller does. It cannot be combined with `quiet`.
        **settings: Settings as for `train`, which override a run's own. `data` names other prompts to score.

    Returns:
        A dict with `reward`, the other measures of a step's episodes, and `replies`: a list with a dict of `prompt`,
        `reply` and `reward` for each prompt. For a run it also has `step`, and `checkpoint`, that step's folder.

    Raises:
        InputError: A setting, file or function cannot be used as given, the run has no held-out data and `data`
            names none, or the checkpoint is damaged or can be neither found nor rebuilt.
        GaveUpError: Something failed and recovery did not help, or every episode failed.
        StoppedError: A signal, such as SIGTERM, stopped the evaluation.
        KeyboardInterrupt: Ctrl-C stopped it.
    """
    given = frozenset(schema.flatten(schema.overlay({}, settings)))
    is_run = (Path(target).expanduser() / "run.json").exists()
    if is_run:
        folder = RunFolder.existing(os.fspath(target))
        config = reopening.evaluating(reopening.to_evaluate(folder, settings))
    else:
        config = reopening.evaluating(schema.overlay({}, {"model": target} | settings))
    warnings = unused.in_eval(config, given)
    command = Command(name="eval", verbose=verbose, config=config, search_path=search_path(), given=given)
    if is_run:
        refuse_missing_files(config.functions)  # before a replay, which may take long
        command = at_step(command, folder, checkpoint, quiet=quiet)
    elif checkpoint != "last":
        warnings.append(f"checkpoint has no effect, because {target} is a model and not a run.")
    return dict(carry_out(command, quiet=quiet, warnings=warnings))
