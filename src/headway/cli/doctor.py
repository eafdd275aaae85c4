"""The commands `doctor` and `watch`."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from headway.cli.arguments import positive
from headway.errors import InputError


def doctor(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    """Print the diagnosis of some logs and dumps, of a live process, or of a headway run."""
    from headway.doctor import showing, sources
    from headway.doctor.case import Case
    from headway.doctor.diagnosis import diagnose, diagnose_run

    case = Case()
    names = arguments.files
    if not names and arguments.pid is None:
        names = ["-"]
        if sys.stdin.isatty():
            print("Paste the log or the dump, then press Ctrl-D.", file=sys.stderr)
    if arguments.seconds and arguments.pid is None:
        print("warning: --seconds has no effect, because --pid is not given.", file=sys.stderr)
    if len(names) == 1 and _is_run_folder(Path(names[0])):
        if arguments.pid is not None:
            print("warning: --pid has no effect, because a run folder names its own processes.", file=sys.stderr)
        finding = diagnose_run(case, Path(names[0]).absolute())
    else:
        for name in names:
            sources.add(case, name)
        if arguments.pid is not None:
            from headway.doctor import live

            live.examine(case, arguments.pid, arguments.seconds or 3.0)
        finding = diagnose(case)
    if arguments.json:
        text = showing.as_json(finding)
    elif arguments.markdown:
        text = showing.as_markdown(finding, case)
    else:
        text = showing.as_text(finding, case)
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _is_run_folder(path: Path) -> bool:
    return (path / "lock").exists() and (path / "status.json").exists()


def watch(arguments: argparse.Namespace, _: dict[str, Any]) -> int:
    """Run a command under watch, and end as it did: with its exit code, or by the same signal."""
    from headway.doctor import watch

    command = arguments.words_to_run
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise InputError("Give the command to watch, as in `headway watch -- python train.py`.")
    if arguments.restarts < 0:
        raise InputError("--restarts cannot be below 0.")
    try:
        pattern = re.compile(arguments.progress) if arguments.progress else None
        resume = shlex.split(arguments.resume_args)
    except (re.error, ValueError) as error:
        raise InputError(f"--progress or --resume-args cannot be read: {error}.") from None
    rules = watch.Rules(
        stall=arguments.stall,
        restarts=arguments.restarts,
        resume=resume,
        pattern=pattern,
        file=arguments.progress_file,
        reports=arguments.reports,
    )
    code = watch.watch(command, rules)
    if code < 0:
        signal_number = -code
        if signal_number != signal.SIGKILL:
            signal.signal(signal_number, signal.SIG_DFL)
        os.kill(os.getpid(), signal_number)
    return code


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="logs, stack or flight-recorder dumps, folders of them, or a run; default: standard input",
    )
    parser.add_argument("--pid", type=int, help="examine this running process and all below it, changing nothing")
    parser.add_argument("--seconds", type=positive, help="between the two looks at it (default: 3)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print verdict, confidence, suspects, evidence and advice")
    form.add_argument("--markdown", action="store_true", help="a redacted report for a bug tracker")


def add_watch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stall", type=positive, default=120.0, metavar="SECONDS", help="with no progress (default: 120)"
    )
    parser.add_argument("--restarts", type=int, default=3, metavar="N", help="before giving up (default: 3)")
    parser.add_argument(
        "--resume-args", default="", metavar="WORDS", help="added at a restart: --resume-args='--resume last'"
    )
    parser.add_argument("--progress", metavar="REGEX", help="only a new match of this in the output is progress")
    parser.add_argument("--progress-file", type=Path, metavar="PATH", help="only a change to this file is progress")
    parser.add_argument(
        "--reports",
        type=Path,
        default=Path("headway-watch"),
        metavar="FOLDER",
        help="where diagnoses go (default: headway-watch)",
    )
    parser.add_argument("words_to_run", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the training command")
