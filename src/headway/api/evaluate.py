"""`headway.evaluate`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from headway.api import comparison, eval_sides
from headway.api.eval_sides import Side
from headway.api.running import PathLike, carry_out
from headway.errors import InputError
from headway.store.evaluations import EvalRecord


def evaluate(
    target: PathLike,
    /,
    *,
    checkpoint: int | str = "last",
    against: int | PathLike | None = None,
    quiet: bool = False,
    verbose: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Score a run's checkpoint or a model on held-out prompts: one greedy completion each, unless `eval` says more.

    Args:
        target: A run's folder, which brings its own settings and held-out data, and keeps the result. Or a settings
            file, whose `model` is scored untrained. Or a model or an adapter, which needs `data` and `rewards`.
        checkpoint: The step of a run to score: "last", "best" (by the run's own evaluations) or a number. A step
            that has no checkpoint is first rebuilt from the journal. For a model it has no effect.
        against: Other weights to compare with, on the same prompts and with the same rewards and sampling: a step of
            the same run (0 is its starting model), another run as "RUN" or "RUN@STEP", or a model.
        quiet: Print only warnings. Progress and warnings go to standard error.
        verbose: Also print a trace of all that the controller does. It cannot be combined with `quiet`.
        **settings: Settings as for `train`, which override a run's or a file's own. `data` names other prompts to
            score, and `eval={"samples": 8}` gives pass@k.

    Returns:
        A dict with `reward`, the other measures of a step's episodes, and `replies`: a list with a dict of `prompt`,
        `reply` and `reward` for each prompt, whose `samples` has all its replies. `overall` and each of `sets` have
        the reward's 95% interval and pass@k. For a run it also has `step`, and `checkpoint`, that step's folder.
        With `against` it has `comparison`, and under `against` such a dict for the other weights.

    Raises:
        InputError: A setting, file or function cannot be used as given, the run has no held-out data and `data`
            names none, or the checkpoint is damaged or can be neither found nor rebuilt.
        GaveUpError: Something failed and recovery did not help, or every episode failed.
        StoppedError: A signal, such as SIGTERM, stopped the evaluation.
        KeyboardInterrupt: Ctrl-C stopped it.
    """
    ours = eval_sides.of_target(target, checkpoint, settings, quiet=quiet, verbose=verbose)
    if against is None:
        return dict(_measure(ours, may_reuse=False, quiet=quiet).result)

    if not ours.command.config.rewarded:
        raise InputError("A comparison is of rewards, and there are none. Give `rewards`, or read each side's `loss`.")
    theirs = eval_sides.of_against(against, ours, quiet=quiet)
    # Theirs goes first, so that a misspelt model is found before any work is done.
    theirs, ours = replace(theirs, warnings=ours.warnings + theirs.warnings), replace(ours, warnings=())
    their_record = _measure(theirs, may_reuse=True, quiet=quiet)
    our_record = _measure(ours, may_reuse=True, quiet=quiet)
    if our_record.yardstick != their_record.yardstick:
        raise InputError(
            f"The prompts or the rewards changed between the evaluations of {theirs.name} and {ours.name}, so the two "
            "cannot be compared. Run the same command again."
        )
    compared = comparison.compare(our_record.result, their_record.result, ours.name, theirs.name)
    return {**our_record.result, "against": dict(their_record.result), "comparison": compared}


def _measure(side: Side, *, may_reuse: bool, quiet: bool) -> EvalRecord:
    command = replace(side.command, details=replace(side.command.details, may_reuse=may_reuse))
    record: EvalRecord = carry_out(command, quiet=quiet, warnings=side.warnings)
    return record
