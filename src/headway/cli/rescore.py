"""`headway rescore`."""

from __future__ import annotations

import argparse
from typing import Any

from headway.cli.arguments import VERBOSE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    raise NotImplementedError
