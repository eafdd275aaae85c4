"""`headway.export`."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Literal

from headway.api.running import PathLike, carry_out
from headway.api.saved_steps import at_step
from headway.config import settings as schema
from headway.config.command import Command
from headway.config.export import ExportDetails, Push
from headway.errors import HeadwayError, InputError
from headway.store import exported, reopening
from headway.store.choosing import choose
from headway.store.folder import RunFolder


def export(
    run: PathLike,
    out: PathLike,
    *,
    merge: bool = False,
    checkpoint: int | str = "last",
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    model: PathLike | None = None,
    push: str | None = None,
    public: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> Path:
    """Write a run's checkpoint as an adapter or a whole model, which PEFT or transformers loads, with a model card.

    Args:
        run: The run's folder.
        out: The folder to write, which must be new or empty. With `push` it may already hold this very export,
            which is then only uploaded.
        merge: Merge the adapter into its base model, and write the whole model. A run that trained without LoRA
            always gives a whole model.
        checkpoint: The step to export: "last", "best" (by the run's own evaluations) or a number. A step that has
            no checkpoint is first rebuilt from the journal.
        dtype: The precision of a whole model. An adapter is always written in float32.
        model: Where the model that the run began with is now, if it has moved.
        push: Also upload the folder to this "owner/name" on the Hugging Face hub, with the token of HF_TOKEN or
            `hf auth login`. If that fails, the folder is kept.
        public: Create that repository as public, or accept one that is.
        quiet: Print only warnings.
        verbose: Also print a trace of all that the controller does. It cannot be combined with `quiet`.

    Returns:
        The absolute path of `out`.

    Raises:
        InputError: `run` is not a run, `out` is not empty or cannot be made, `dtype` is unknown, the base model is
            not the run's, or the checkpoint is damaged or can be neither found nor rebuilt. Or `push` is no
            such name, or the hub refuses the token.
        GaveUpError: Something failed, and recovery did not help.
        StoppedError: A signal, such as SIGTERM, stopped the export.
        KeyboardInterrupt: Ctrl-C stopped it.
    """
    folder = RunFolder.existing(os.fspath(run))
    target = Path(out).expanduser().absolute()
    if dtype not in ("float32", "bfloat16", "float16"):
        raise InputError(f'dtype should be "float32", "bfloat16" or "float16", not {dtype!r}.')
    if push is not None:
        _check_repository(push)
    _prepare_target(target, may_hold_export=bool(push))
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
        details=ExportDetails(run=folder.path, push=Push(repository=push, public=public) if push else None),
    )
    warnings = []
    if dtype != "float32" and not whole_model:
        warnings.append(
            "dtype has no effect, because an adapter is always written in float32. "
            "Merge it to get a model in that dtype."
        )
    if public and not push:
        warnings.append("public has no effect, because nothing is pushed.")
    if push:  # before a replay or a merge, which may take long
        choose(folder.path, checkpoint)  # but a wrong step is to create no repository
        carry_out(replace(command, details=replace(command.details, only_reserve=True)), quiet=quiet)
    command = at_step(command, folder, checkpoint, quiet=quiet)
    _prepare_target(target, may_hold_export=bool(push) and exported.is_done(command))
    try:
        carry_out(command, quiet=quiet, warnings=warnings)
    except (HeadwayError, KeyboardInterrupt) as error:
        if push and exported.is_done(command):
            error.args = (f"{error} The export is kept. To push it again: {_command_line(command)}",)
        raise
    return target


def _check_repository(name: object) -> None:
    """Raise InputError unless the hub would accept this as the name of a repository."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if not (isinstance(name, str) and "/" in name and exported.HUB_NAME.fullmatch(name)):
        raise InputError(f"push should be owner/name, in letters, digits, -, _ and ., not {name!r}.")
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"push: {error}") from None


def _prepare_target(target: Path, *, may_hold_export: bool) -> None:
    """Make sure that an export can be renamed to this path, or is there already. Raises InputError."""
    try:
        is_export = "fingerprint" in exported.read(target)
        if target.exists() and any(target.iterdir()) and not (is_export and may_hold_export):
            raise InputError(f"{target} is not empty. Choose a new folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{target} cannot be made a folder: {error.strerror}.") from None


def _command_line(command: Command) -> str:
    """Return the command that pushes this export, whatever the run's last step is by then."""
    details: ExportDetails = command.details
    assert details.push
    words = ["headway", "export", details.run, command.target, "--checkpoint", command.step]
    if command.merge:
        words.append("--merge")
    if command.dtype != "float32":
        words += ["--dtype", command.dtype]
    words += ["--push", details.push.repository]
    if details.push.public:
        words.append("--public")
    return shlex.join(map(str, words))
