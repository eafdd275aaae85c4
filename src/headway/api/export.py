"""`headway.export`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

from headway.api.running import PathLike, carry_out
from headway.api.saved_steps import at_step
from headway.config import settings as schema
from headway.config.command import Command
from headway.errors import InputError
from headway.store import reopening
from headway.store.folder import RunFolder


def export(
    run: PathLike,
    out: PathLike,
    *,
    merge: bool = False,
    checkpoint: int | str = "last",
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    model: PathLike | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> Path:
    """Write a run's checkpoint as an adapter or a whole model, which PEFT or transformers loads.

    Args:
        run: The run's folder.
        out: The folder to write, which must be new or empty.
        merge: Merge the adapter into its base model, and write the whole model. A run that trained without LoRA
            always gives a whole model.
        checkpoint: The step to export: "last", "best" (by the run's own evaluations) or a number. A step that has
            no checkpoint is first rebuilt from the journal.
        dtype: The precision of a whole model. An adapter is always written in float32.
        model: Where the model that the run began with is now, if it has moved.
        quiet: Print only warnings.
        verbose: Also print a trace of all that the controller does. It cannot be combined with `quiet`.

    Returns:
        The absolute path of `out`.

    Raises:
        InputError: `run` is not a run, `out` is not empty or cannot be made, `dtype` is unknown, the base model is
            not the run's, or the checkpoint is damaged or can be neither found nor rebuilt.
        GaveUpError: Something failed, and recovery did not help.
        StoppedError: A signal, such as SIGTERM, stopped the export.
        KeyboardInterrupt: Ctrl-C stopped it.
    """
    folder = RunFolder.existing(os.fspath(run))
    target = Path(out).expanduser().absolute()
    if dtype not in ("float32", "bfloat16", "float16"):
        raise InputError(f'dtype should be "float32", "bfloat16" or "float16", not {dtype!r}.')
    _prepare_target(target)
    moved = {"model": model} if model else {}
    stored = reopening.of_weights(folder, moved)
    whole_model = merge or not stored["lora"]["rank"]
    load_dtype = "float32" if whole_model else "bfloat16"  # nothing may be rounded before the merge
    config = schema.validate(stored | {"device": "cpu", "dtype": load_dtype, "quantize": None})
    command = Command(
        name="export",
        verbose=verbose,
        config=config,
        search_path=[],
        given=frozenset(moved),
        target=target,
        merge=merge,
        dtype=dtype,
    )
    warnings = []
    if dtype != "float32" and not whole_model:
        warnings.append(
            "dtype has no effect, because an adapter is always written in float32. "
            "Merge it to get a model in that dtype."
        )
    command = at_step(command, folder, checkpoint, quiet=quiet)
    carry_out(command, quiet=quiet, warnings=warnings)
    return target


def _prepare_target(target: Path) -> None:
    """Make sure that an export can be renamed to this path. Raises InputError."""
    try:
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{target} is not empty. Choose a new folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{target} cannot be made a folder: {error.strerror}.") from None
