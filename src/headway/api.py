"""The Python entrances. Each checks its settings here, then hands the work to a supervised tree of processes."""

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
    """Train, or resume the run in `out`, and return it.

    Settings come from the TOML file, if one is given, and from the keywords, which win. A table is a dict or its
    config class. With `quiet`, only warnings are printed. With `verbose`, so is a trace of all that the
    controller does.

    Raises InputError for bad input, GaveUpError when recovery did not help, StoppedError on SIGTERM and
    KeyboardInterrupt on Ctrl-C. The same call resumes after any of them.
    """
    config = schema.load(file, settings, _script_name())
    _carry_out(Command(name="train", verbose=verbose, config=config, search_path=_search_path(file)), quiet=quiet)
    return Run(config.out)


def evaluate(
    target: PathLike, /, *, checkpoint: int | str = "last", quiet: bool = False, verbose: bool = False, **settings: Any
) -> dict[str, Any]:
    """Score greedy replies from a run's checkpoint ("last", "best" or a step), or from a model or adapter.

    A run brings its own settings and held-out data; a model needs `data` and `rewards`. The result has `reward`,
    the other measures of a step's episodes, and `replies`. For a run it also has `step` and `checkpoint`.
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
    """Write a run's checkpoint as an adapter, or with `merge` as a whole model in `dtype`, and return the folder.

    `model` says where the model that the run began with is now, if it has moved.
    """
    folder, target = RunFolder.existing(os.fspath(run)), Path(out).expanduser().absolute()
    if dtype not in ("float32", "bfloat16", "float16"):
        raise InputError(f'dtype should be "float32", "bfloat16" or "float16", not {dtype!r}.')
    try:
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{target} is not empty. Choose a new folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{target} cannot be made a folder: {error.strerror}.") from None
    moved = {"model": model} if model else {}
    earlier = reopening.of_weights(folder, moved)
    whole = merge or not earlier["lora"]["rank"]  # then nothing may be rounded before the merge
    config = schema.validate(earlier | {"device": "cpu", "dtype": "float32" if whole else "bfloat16", "quantize": None})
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
    idle = (
        "dtype has no effect, because an adapter is always written in float32. Merge it to get a model in that dtype."
    )
    warnings = [idle] if dtype != "float32" and not whole else []
    _carry_out(_at_step(command, folder, checkpoint, quiet=quiet), quiet=quiet, warnings=warnings)
    return target


def check(file: PathLike | None, settings: dict[str, Any], card_gb: float | None, *, verbose: bool = False) -> None:
    config = schema.load(file, settings)
    _carry_out(
        Command(name="check", verbose=verbose, config=config, search_path=_search_path(file), card_gb=card_gb),
        quiet=False,
    )


def _carry_out(command: Command, *, quiet: bool, warnings: Sequence[str] = (), stream: TextIO | None = None) -> Any:
    config, training = command.config, command.name == "train"
    if quiet and command.verbose:
        raise InputError("quiet and verbose contradict each other. Remove one.")
    _refuse_wrong_launch()
    if command.name in ("train", "eval", "check") and not command.card_gb:
        _refuse_missing_files(config.functions)
    keep_secret(*_secrets_of(config))
    try:
        job = Job(
            command=pickle.dumps(command),
            folder=config.out if command.name in ("train", "replay") else None,
            patience=config.patience,
            trains=training,
            secrets=known_secrets(),
        )
    except Exception as error:
        raise InputError(
            f"The settings hold something that cannot be sent to another process: {summarize(error)}"
        ) from None
    display = Display(stream or _stream_of(command), quiet=quiet)
    for warning in (*command.warnings, *warnings):
        display.hear(Notice(warning, warning=True))

    async def on_failure(outcome: Outcome) -> None:
        text = safe(scrub(f"headway gave up on {config.out}. {outcome.message}"))
        news = {"text": text, "run": str(config.out), "exit_code": outcome.exit_code}
        await notify.tell(news, config.notify.webhook, config.notify.command, display.hear)

    last_words = ""
    try:
        outcome = Caller(job, display.hear, on_failure).run()
        last_words = "" if outcome.exit_code else outcome.message
    finally:
        display.close(last_words)
    if not outcome.exit_code:
        return outcome.result
    message = safe(scrub(outcome.message)) + " The same command resumes." * (training and outcome.exit_code > 128)
    raise (
        KeyboardInterrupt(message)
        if outcome.exit_code == 128 + signal.SIGINT
        else error_for(outcome.exit_code, message)
    )


def _stream_of(command: Command) -> TextIO:
    return sys.stderr if command.name == "eval" else sys.stdout  # eval's standard output is its result


def _secrets_of(config: Config) -> set[str]:
    named = {os.environ.get(variable, "") for variable in config.secret_variables}
    return named | secrets_in(config.model_dump()) | secrets_in(config.notify.model_dump())


def _at_step(command: Command, folder: RunFolder, which: int | str, *, quiet: bool) -> Command:
    """Return the order for the checkpoint of that step, which is first made from the journal if there is none."""
    choice, saved = choose(folder.path, which), Checkpoints(folder.path)
    command = replace(command, checkpoint=saved.path(choice.step), step=choice.step, record=folder.record() or {})
    if not choice.saved:
        moved = {name: getattr(command.config, name) for name in command.given & {"model", "tokenizer", "device"}}
        config = schema.validate(reopening.on_this_machine(reopening.of_weights(folder, moved)))
        try:
            replay = replace(command, name="replay", config=config, search_path=_search_path())
            _carry_out(replay, quiet=quiet, stream=_stream_of(command))
        except InputError as error:
            others = f" The steps {steps} have one, and need no replay." if (steps := saved.steps()) else ""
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
    near = [str(Path(file).expanduser().parent)] if file else []
    return list(dict.fromkeys(os.path.abspath(path) for path in (*near, *sys.path, "")))


def _script_name() -> str:
    return Path(getattr(sys.modules.get("__main__"), "__file__", "run")).stem.strip("<>_")
