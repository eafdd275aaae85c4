"""`headway report`."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path
from typing import Any

import headway
from headway.errors import InputError
from headway.utils.text import safe


def report(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    """Write the report of one or more runs as a page, or serve it live."""
    opened = [headway.open_run(path) for path in arguments.runs]
    runs = list({run.path: run for run in opened}.values())  # each run once
    if arguments.serve:
        from headway.report.serving import serve
        from headway.runtime import waiting

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background jobs start with it ignored
        waiting.run(serve(runs, arguments.host or "127.0.0.1", arguments.port or 0, _announce))
        return
    from headway.report import page

    if arguments.host is not None or arguments.port is not None:
        print("warning: --host and --port have no effect, because --serve is not given.", file=sys.stderr)
    path = arguments.out
    if not path:
        folder = runs[0].path if len(runs) == 1 else Path.cwd()
        path = folder / "report.html"
        if path.exists() and not page.is_report(path):
            raise InputError(f"{path} is not a report of headway's, so it was left alone. Choose a file with --out.")
    page.write(runs, path)
    print(safe(f"Wrote {path}"))


def _announce(url: str) -> None:
    print(f"The report is live at {url} until Ctrl-C.", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="several are compared")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--out", type=Path, metavar="FILE", help="default: report.html in the run, or here if there are several"
    )
    where.add_argument("--serve", action="store_true", help="keep the page live, with every step's replies")
    parser.add_argument("--host", help="to serve on; the page has no password (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="to serve on (default: any free one)")
