"""The Python API. Each function checks its settings here, then hands the work to a supervised tree of processes."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TextIO

from headway.config import settings as schema
from headway.config import unused
from headway.config.command import Command
from headway.config.config import Config
from headway.config.functions import Function
from headway.errors import InputError, error_for
from headway.events import Job, Notice, Outcome
from headway.report.display import Display
from headway.runtime.process import tree
from headway.runtime.supervision import notify
from headway.runtime.supervision.caller import Caller
from headway.store import reopening
from headway.store.checkpoints import Checkpoints
from headway.store.choosing import choose
from headway.store.folder import RunFolder
from headway.store.run import Run
from headway.store.settings import secrets_in
from headway.utils.text import keep_secret, known_secrets, safe, scrub, summarize

PathLike = str | os.PathLike[str]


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
    config = schema.load(file, settings, _script_name())
    command = Command(name="train", verbose=verbose, config=config, search_path=_search_path(file))
    _carry_out(command, quiet=quiet)
    return Run(config.out)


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
    command = Command(name="eval", verbose=verbose, config=config, search_path=_search_path(), given=given)
    if is_run:
        _refuse_missing_files(config.functions)  # before a replay, which may take long
        command = _at_step(command, folder, checkpoint, quiet=quiet)
    elif checkpoint != "last":
        warnings.append(f"checkpoint has no effect, because {target} is a model and not a run.")
    return dict(_carry_out(command, quiet=quiet, warnings=warnings))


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
    command = _at_step(command, folder, checkpoint, quiet=quiet)
    _carry_out(command, quiet=quiet, warnings=warnings)
    return target


def check(file: PathLike | None, settings: dict[str, Any], card_gb: float | None, *, verbose: bool = False) -> None:
    """Try a configuration without training. With `card_gb`, only plan memory, for GPUs of that size."""
    config = schema.load(file, settings)
    command = Command(name="check", verbose=verbose, config=config, search_path=_search_path(file), card_gb=card_gb)
    _carry_out(command, quiet=False)


def _prepare_target(target: Path) -> None:
    """Make sure that an export can be renamed to this path. Raises InputError."""
    try:
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{target} is not empty. Choose a new folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{target} cannot be made a folder: {error.strerror}.") from None


def _carry_out(command: Command, *, quiet: bool, warnings: Sequence[str] = (), stream: TextIO | None = None) -> Any:
    """Run the command in supervised processes, and show its progress. Return its result, or raise what ended it."""
    config = command.config
    if quiet and command.verbose:
        raise InputError("quiet and verbose contradict each other. Remove one.")
    _refuse_wrong_launch()
    if command.name in ("train", "eval", "check") and not command.card_gb:
        _refuse_missing_files(config.functions)
    keep_secret(*_secrets_of(config))
    job = _job_for(command)
    display = Display(stream or _stream_of(command), quiet=quiet)
    for warning in (*command.warnings, *warnings):
        display.hear(Notice(warning, warning=True))

    async def on_failure(outcome: Outcome) -> None:
        text = safe(scrub(f"headway gave up on {config.out}. {outcome.message}"))
        payload = {"text": text, "run": str(config.out), "exit_code": outcome.exit_code}
        await notify.tell(payload, config.notify.webhook, config.notify.command, display.hear)

    closing_message = ""
    try:
        outcome = Caller(job, display.hear, on_failure).run()
        if not outcome.exit_code:
            closing_message = outcome.message
    finally:
        display.close(closing_message)
    if outcome.exit_code:
        raise _error_of(outcome, resumable=command.name == "train")
    return outcome.result


def _job_for(command: Command) -> Job:
    config = command.config
    try:
        return Job(
            command=pickle.dumps(command),
            folder=config.out if command.name in ("train", "replay") else None,
            patience=config.patience,
            trains=command.name == "train",
            secrets=known_secrets(),
        )
    except Exception as error:
        raise InputError(
            f"The settings hold something that cannot be sent to another process: {summarize(error)}"
        ) from None


def _error_of(outcome: Outcome, *, resumable: bool) -> BaseException:
    message = safe(scrub(outcome.message))
    stopped_by_signal = outcome.exit_code > 128
    if resumable and stopped_by_signal:
        message += " The same command resumes."
    if outcome.exit_code == 128 + signal.SIGINT:
        return KeyboardInterrupt(message)
    return error_for(outcome.exit_code, message)


def _stream_of(command: Command) -> TextIO:
    return sys.stderr if command.name == "eval" else sys.stdout  # eval's standard output is its result


def _secrets_of(config: Config) -> set[str]:
    named = {os.environ.get(variable, "") for variable in config.secret_variables}
    return named | secrets_in(config.model_dump()) | secrets_in(config.notify.model_dump())


def _at_step(command: Command, folder: RunFolder, which: int | str, *, quiet: bool) -> Command:
    """Point the command at the checkpoint of that step, which is first made from the journal if there is none."""
    choice = choose(folder.path, which)
    saved = Checkpoints(folder.path)
    command = replace(command, checkpoint=saved.path(choice.step), step=choice.step, record=folder.record() or {})
    if not choice.saved:
        moved = {name: getattr(command.config, name) for name in command.given & {"model", "tokenizer", "device"}}
        config = schema.validate(reopening.on_this_machine(reopening.of_weights(folder, moved)))
        try:
            replay = replace(command, name="replay", config=config, search_path=_search_path())
            _carry_out(replay, quiet=quiet, stream=_stream_of(command))
        except InputError as error:
            steps = saved.steps()
            others = f" The steps {steps} have one, and need no replay." if steps else ""
            raise InputError(
                f"Step {choice.step} has no checkpoint, and the journal could not be replayed to make one. "
                f"{error}{others}"
            ) from None
    return replace(command, warnings=choice.warnings)


def _refuse_wrong_launch() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ:
        raise InputError(
            "headway starts its own processes, and needs neither torchrun nor accelerate launch. Run it directly."
        )
    if tree.LINEAGE in os.environ:
        raise InputError(
            "headway was started from inside a run, probably because importing a reward's file starts training. "
            'Move the reward to a file of its own, or put that call under `if __name__ == "__main__":`.'
        )


def _refuse_missing_files(functions: list[Function]) -> None:
    for function in functions:
        if function.file and not function.file.is_file():
            raise InputError(f"There is no file {function.file}, in which to find {function.name}.")


def _search_path(file: PathLike | None = None) -> list[str]:
    """Return where the user's modules are found: beside the settings file, on `sys.path`, and in the cwd."""
    near = [str(Path(file).expanduser().parent)] if file else []
    return list(dict.fromkeys(os.path.abspath(path) for path in (*near, *sys.path, "")))


def _script_name() -> str:
    script = getattr(sys.modules.get("__main__"), "__file__", "run")
    return Path(script).stem.strip("<>_")
