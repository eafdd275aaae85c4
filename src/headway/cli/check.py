"""`headway check`."""

from __future__ import annotations

import argparse
from typing import Any

from headway.cli.arguments import VERBOSE, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a TOML or YAML file of settings")
    parser.add_argument("--card-gb", type=positive, metavar="GB", help="only plan memory, for GPUs of this size")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    from headway.api.check import check

    check(arguments.file, settings, arguments.card_gb, verbose=arguments.verbose)
