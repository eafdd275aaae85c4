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

from headway.errors import InputError


def doctor(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    from headway.doctor import showing, sources
    from headway.doctor.case import Case
    from headway.doctor.diagnosis import diagnose, diagnose_run

    names, case = arguments.files or ([] if arguments.pid is not None else ["-"]), Case()
    if not arguments.files and arguments.pid is None and sys.stdin.isatty():
        print("Paste the log or the dump, then press Ctrl-D.", file=sys.stderr)
    if arguments.seconds and arguments.pid is None:
        print("warning: --seconds has no effect, because --pid is not given.", file=sys.stderr)
    if len(names) == 1 and all((Path(names[0]) / name).exists() for name in ("lock", "status.json")):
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
    show = showing.as_markdown if arguments.markdown else showing.as_text
    text = showing.as_json(finding) if arguments.json else show(finding, case)
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def watch(arguments: argparse.Namespace, _: dict[str, Any]) -> int:
    from headway.doctor import watch

    if not (command := arguments.words_to_run[arguments.words_to_run[:1] == ["--"] :]):
        raise InputError("Give the command to watch, as in `headway watch -- python train.py`.")
    if arguments.restarts < 0:
        raise InputError("--restarts cannot be below 0.")
    try:
        pattern, resume = arguments.progress and re.compile(arguments.progress), shlex.split(arguments.resume_args)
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
    if (code := watch.watch(command, rules)) < 0:  # end as the command did
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code
