"""From an exception in the user's code to a Failure with its stack and fitting advice. This runs in the worker."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Collection
from pathlib import Path

from headway.errors import InputError, did_you_mean
from headway.types import Failure
from headway.utils.text import summarize
from headway.workers import connections

_OURS = tuple(
    str(Path(__file__).parents[1] / name)
    for name in (
        "workers/worker.py", "workers/connections.py", "rewards/calls.py", "compat/reward_dialects.py",
        "api/rescore_debug.py",
    )
)  # fmt: skip
_WRONG_CALL = re.compile(r"missing \d+ required|unexpected keyword argument|positional argument|multiple values for")


def failure_of(error: BaseException, given: object, keywords: Collection[str] = ()) -> Failure:
    """Describe an exception from the user's code, leaving headway's own calling frames out of its stack.

    given: the call's input. keywords: the names that a reward was offered.
    """
    frames = traceback.TracebackException.from_exception(error)
    frames.stack[:] = [frame for frame in frames.stack if frame.filename not in _OURS]
    remote = connections.is_servers_fault(error)
    return Failure(
        kind="raised",
        what=str(error) if isinstance(error, InputError) else f"raised {summarize(error)}",
        evidence={"Stack": "".join(frames.format())},
        pid=os.getpid(),
        remote=remote,
        address=connections.contacts.own_server(given) if remote else None,
        advice="Look at that server's own log." if remote else _advice(error, frames.stack, keywords),
    )


def wants_a_terminal(error: BaseException) -> bool:
    """Return whether the code stopped in a debugger, which found nobody to read commands from."""
    return type(error).__name__ == "BdbQuit"


def _advice(error: BaseException, stack: traceback.StackSummary, keywords: Collection[str]) -> str:
    line = (stack[-1].line or "") if stack else ""
    if wants_a_terminal(error) or (isinstance(error, EOFError) and "input(" in line):
        return (
            "Your code runs in a process with no terminal, so breakpoint() and input() cannot work there. "
            "Remove that call. `headway rescore --debug` runs a reward where it does work."
        )
    if isinstance(error, ImportError):
        return "Install that module, or correct the import."
    if not keywords:
        return ""
    offered = f"It is called by keyword with: {', '.join(keywords)}."
    if isinstance(error, TypeError) and _WRONG_CALL.search(str(error)) and (not stack or "**" in line):
        return f"Its signature does not fit the call. {offered} Add **kwargs to take those that it does not use."
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    if isinstance(key, str) and key not in keywords and _reads_from_kwargs(line, key):
        renaming = f'To give a column that name, set the reward\'s columns = {{ its_name = "{key}" }}.'
        return f'It gets no "{key}".{did_you_mean(key, keywords)} {offered} {renaming}'
    return ""


def _reads_from_kwargs(line: str, key: str) -> bool:
    """Return whether a line of source has `kwargs["key"]`, or the same with a shorter name such as `kw` or `k`."""
    return bool(re.search(rf"\b(k|kw\w*)\[['\"]{re.escape(key)}['\"]", line))
