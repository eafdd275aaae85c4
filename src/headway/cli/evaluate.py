"""`headway eval`."""

from __future__ import annotations

import argparse
import json
from typing import Any

import headway
from headway.cli.arguments import CHECKPOINT, VERBOSE
from headway.utils.text import safe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN|MODEL", help="a model also needs --data and --rewards")
    parser.add_argument("--checkpoint", **CHECKPOINT)
    parser.add_argument("--json", action="store_true", help="print every measure and reply as JSON")
    parser.add_argument("--quiet", action="store_true", help="print only warnings and the result")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    keywords = {"checkpoint": arguments.checkpoint} | settings
    result = headway.evaluate(arguments.target, quiet=arguments.quiet, verbose=arguments.verbose, **keywords)
    if arguments.json:
        print(json.dumps(result, indent=1))
        return
    if "checkpoint" in result:
        print(f"{'checkpoint':24} {safe(result['checkpoint'])}")
    for name, value in result.items():
        if isinstance(value, int | float):
            print(f"{safe(name):24} {round(value, 4)}")
