"""Run a command in supervised processes, and turn its end into a result or an error."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from headway.config.command import Command
from headway.config.config import Config
from headway.config.functions import Function
from headway.errors import InputError, error_for
from headway.events import Job, Notice, Outcome
from headway.report.display import Display
from headway.runtime.process import tree
from headway.runtime.supervision import notify
from headway.runtime.supervision.caller import Answers, Caller
from headway.store.settings import secrets_in
from headway.utils.text import keep_secret, known_secrets, safe, scrub, summarize

PathLike = str | os.PathLike[str]

_PRINT_A_RESULT = ("eval", "rescore", "chat")  # so their progress goes to standard error


def carry_out(
    command: Command,
    *,
    quiet: bool,
    warnings: Sequence[str] = (),
    stream: TextIO | None = None,
    answers: Answers | None = None,
) -> Any:
    """Run the command in supervised processes, and show its progress. Return its result, or raise what ended it."""
    config = command.config
    if quiet and command.verbose:
        raise InputError("quiet and verbose contradict each other. Remove one.")
    _refuse_wrong_launch()
    if command.name in ("train", "eval", "check", "rescore") and not command.card_gb:
        refuse_missing_files(config.functions)
    keep_secret(*_secrets_of(config))
    job = _job_for(command)
    display = Display(stream or stream_of(command), quiet=quiet)
    for warning in (*command.warnings, *warnings):
        display.hear(Notice(warning, warning=True))

    async def on_failure(outcome: Outcome) -> None:
        text = safe(scrub(f"headway gave up on {config.out}. {outcome.message}"))
        payload = {"text": text, "run": str(config.out), "exit_code": outcome.exit_code}
        await notify.tell(payload, config.notify.webhook, config.notify.command, display.hear)

    closing_message = ""
    try:
        outcome = Caller(job, display.hear, on_failure, answers or {}).run()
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


def stream_of(command: Command) -> TextIO:
    return sys.stderr if command.name in _PRINT_A_RESULT else sys.stdout


def _secrets_of(config: Config) -> set[str]:
    named = {os.environ.get(variable, "") for variable in config.secret_variables}
    return named | secrets_in(config.model_dump()) | secrets_in(config.notify.model_dump())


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


def refuse_missing_files(functions: list[Function]) -> None:
    for function in functions:
        if function.file and not function.file.is_file():
            raise InputError(f"There is no file {function.file}, in which to find {function.name}.")


def search_path(file: PathLike | None = None) -> list[str]:
    """Return where the user's modules are found: beside the settings file, on `sys.path`, and in the cwd."""
    near = [str(Path(file).expanduser().parent)] if file else []
    return list(dict.fromkeys(os.path.abspath(path) for path in (*near, *sys.path, "")))
