"""`headway rescore`."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from headway.cli.arguments import RUN, VERBOSE
from headway.utils.arguments import given_flags
from headway.utils.text import redact, safe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--rewards FILE.py:NAME ... takes the place of the run's rewards. Default: its own, as their files are now.\n"
        "--data FILE says where the data is, for columns that the journal lacks.\n"
        "Other settings that bear on a score, such as --deadlines.reward, may follow too."
    )
    parser.add_argument("run", metavar="RUN", help=RUN)
    parser.add_argument("--steps", type=_steps, metavar="N|A:B", help="only this step, or steps A to B")
    parser.add_argument("--group", type=int, metavar="N", help="only this group of each step, from 0")
    parser.add_argument("--row", type=int, metavar="N", help="only the replies to this row of the data, from 0")
    parser.add_argument("--held-out", action="store_true", help="score the evaluations' episodes instead")
    parser.add_argument("--incident", metavar="NAME", help="score the input that a failed reward's incident kept")
    parser.add_argument("--debug", action="store_true", help="run the rewards in this process, so breakpoint() works")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    parser.add_argument("--quiet", action="store_true", help="print only warnings and the result")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    from headway.api.rescore import rescore
    from headway.controller.rescoring.request import Selection
    from headway.report import rescoring

    selection = Selection(
        steps=arguments.steps,
        group=arguments.group,
        row=arguments.row,
        held_out=arguments.held_out,
        incident=arguments.incident,
    )
    # What a reward prints under --debug must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        result = rescore(
            arguments.run, selection, settings, debug=arguments.debug, quiet=arguments.quiet, verbose=arguments.verbose
        )
    fork_step = result["fork_step"]
    result["fork_command"] = None if fork_step is None else _fork_command(arguments, fork_step)
    result["debug_command"] = _debug_command(arguments, result["first_failure"])
    if arguments.json:
        print(json.dumps(result, indent=1))
    elif arguments.incident:
        print(safe(rescoring.of_incident(result)))
    else:
        print(safe(rescoring.of_journal(result)))


def _steps(word: str) -> range:
    found = re.fullmatch(r"(\d+)|(\d*)[:-](\d*)", word)
    if not found:
        raise argparse.ArgumentTypeError("should be a step, or a range such as 10:20, 10: or :20")
    first, last = (found[1], found[1]) if found[1] else (found[2], found[3])
    return range(int(first or 0), int(last) + 1 if last else sys.maxsize)


def _fork_command(arguments: argparse.Namespace, step: int) -> str:
    from headway.store.files import unused_name

    parent = Path(arguments.run).expanduser()
    if parent.name in ("", ".."):
        parent = parent.resolve()
    settings = _settings_words(arguments)
    if "--out" not in settings:
        settings += ["--out", str(unused_name(parent.with_name(f"{parent.name}-fork")))]
    return redact(shlex.join(["headway", "train", "--fork", f"{parent}@{step}", *settings]))


def _debug_command(arguments: argparse.Namespace, failure: dict[str, Any] | None) -> str | None:
    if not failure:
        return None
    where = ["--steps", str(failure["step"]), "--group", str(failure["group"])]
    if arguments.held_out:
        where.append("--held-out")
    if arguments.incident:
        where = ["--incident", arguments.incident]
    settings = _settings_words(arguments, but="judge")
    return redact(shlex.join(["headway", "rescore", arguments.run, "--debug", *where, *settings]))


def _settings_words(arguments: argparse.Namespace, but: str = "") -> list[str]:
    """Return the settings on the command line as they were typed, but for those of one table."""
    flags = [(name, values) for name, values in given_flags(arguments) if name.partition(".")[0] != but]
    return [word for name, values in flags for word in (f"--{name}", *values)]
