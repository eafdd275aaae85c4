"""`headway chat`."""

from __future__ import annotations

import argparse
from typing import Any

from headway.cli.arguments import CHECKPOINT, VERBOSE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN|MODEL", help="a run's folder, an export, or any model or adapter")
    parser.add_argument("--checkpoint", **CHECKPOINT)
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    from headway.api.chat import chat

    chat(
        arguments.target, settings, checkpoint=arguments.checkpoint, greedy=arguments.greedy, verbose=arguments.verbose
    )
