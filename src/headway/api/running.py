"""Run a command in supervised processes, and turn its end into a result or an error."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, cast

from headway.config.command import Command
from headway.config.config import Config
from headway.config.functions import Function
from headway.errors import InputError, error_for
from headway.events import CallCallback, Job, Notice, Outcome
from headway.report.display import Display
from headway.report.writer import NonBlockingWriter
from headway.runtime.process import tree
from headway.runtime.reporter import Reporter
from headway.runtime.supervision import notify
from headway.runtime.supervision.callbacks import Callback, Callbacks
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
    return Execution(command, quiet=quiet, warnings=warnings, stream=stream, answers=answers).result()


class Execution:
    """One command, with its display and its side of the supervision. It begins when it is first waited for."""

    def __init__(
        self,
        command: Command,
        *,
        quiet: bool,
        warnings: Sequence[str] = (),
        stream: TextIO | None = None,
        answers: Answers | None = None,
        callbacks: Mapping[str, Callback] | None = None,
        in_background: bool = False,
    ) -> None:
        """Raises InputError for what can be refused before any process starts."""
        config = command.config
        if quiet and command.verbose:
            raise InputError("quiet and verbose contradict each other. Remove one.")
        _refuse_wrong_launch()
        if command.name in ("train", "eval", "check", "rescore") and not command.card_gb:
            refuse_missing_files(config.functions)
        keep_secret(*_secrets_of(config))
        job = _job_for(command)
        self.command = command

        stream = stream or stream_of(command)
        # A terminal's live panel would draw over what the user's code prints. A writer of ours is no terminal.
        self._plain = NonBlockingWriter(stream) if callbacks or in_background else None
        self._display = Display(cast(TextIO, self._plain) if self._plain else stream, quiet=quiet)
        for warning in (*command.warnings, *warnings):
            self.warn(warning)

        self.callbacks = Callbacks(callbacks or {}, config.deadlines.callback, Reporter(job.folder, self._display.hear))
        self.caller = Caller(
            job,
            self._hear,
            {**(answers or {}), CallCallback: self.callbacks.answer},
            on_success=self.callbacks.finish,
            on_failure=self._notify,
            on_end=self._close,
        )

    def result(self) -> Any:
        """Wait for the command's end. Return its result, or raise what ended it."""
        outcome = self.caller.outcome()
        if outcome.exit_code:
            raise _error_of(outcome, resumable=self.command.name == "train")
        return outcome.result

    def warn(self, text: str) -> None:
        self._display.hear(Notice(text, warning=True))

    def _hear(self, message: object) -> None:
        self.callbacks.hear(message)
        self._display.hear(message)

    async def _notify(self, outcome: Outcome) -> None:
        config = self.command.config
        text = safe(scrub(f"headway gave up on {config.out}. {outcome.message}"))
        payload = {"text": text, "run": str(config.out), "exit_code": outcome.exit_code}
        await notify.tell(payload, config.notify.webhook, config.notify.command, self._display.hear)

    def _close(self, outcome: Outcome | None) -> None:
        self.callbacks.close()
        if outcome and outcome.exit_code and not self.caller.is_awaited:  # it may be long before the error is raised
            self.warn(f"The run has ended. {scrub(outcome.message)}")
        self._display.close(outcome.message if outcome and not outcome.exit_code else "")
        if self._plain:
            self._plain.finish()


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
