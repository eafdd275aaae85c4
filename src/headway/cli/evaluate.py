"""`headway eval`."""

from __future__ import annotations

import argparse
import json
from typing import Any

import headway
from headway.cli import eval_tables
from headway.cli.arguments import CHECKPOINT, VERBOSE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="RUN|FILE|MODEL",
        help="a run; a settings file, for its starting model; or a model, which also needs --data and --rewards",
    )
    parser.add_argument("--checkpoint", **CHECKPOINT)
    parser.add_argument(
        "--against",
        metavar="STEP|RUN[@STEP]|MODEL",
        help="compare with these weights on the same prompts; step 0 is the run's starting model",
    )
    parser.add_argument("--json", action="store_true", help="print every measure and reply as JSON")
    parser.add_argument("--quiet", action="store_true", help="print only warnings and the result")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    keywords = {"checkpoint": arguments.checkpoint} | settings
    if arguments.against is not None:
        keywords["against"] = arguments.against
    result = headway.evaluate(arguments.target, quiet=arguments.quiet, verbose=arguments.verbose, **keywords)
    print(json.dumps(result, indent=1) if arguments.json else eval_tables.text_of(result))
