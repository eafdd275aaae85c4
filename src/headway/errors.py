"""The ways in which a run ends early, each with the command's exit code."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class HeadwayError(Exception):
    """An end that headway can explain. The message names the cause and the fix."""

    exit_code = 3


class InputError(HeadwayError):
    """A setting, file or function cannot be used as given."""

    exit_code = 2


class GaveUpError(HeadwayError):
    """Recovery did not help. The run can be resumed once the cause is fixed."""


class StoppedError(HeadwayError):
    """A signal stopped the run, which can be resumed."""

    def __init__(self, message: str, signal: int = 15) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


def error_for(exit_code: int, message: str) -> HeadwayError:
    """Rebuild the error that ended another process."""
    if exit_code > 128:
        return StoppedError(message, exit_code - 128)
    return InputError(message) if exit_code == InputError.exit_code else GaveUpError(message)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return ` Did you mean "x"?` for the nearest choice, or nothing if none is near."""
    word = word.lower()
    near = difflib.get_close_matches(word, list(choices), n=10)
    near.sort(key=lambda choice: sorted(choice) != sorted(word))  # swapped letters are the likeliest slip
    return f' Did you mean "{near[0]}"?' if near else ""
