"""`headway train`."""

from __future__ import annotations

import argparse
from typing import Any

import headway
from headway.cli.arguments import VERBOSE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a TOML or YAML file of settings; flags override it")
    parser.add_argument(
        "--detach", action="store_true", help="return once training has begun, and outlive the terminal"
    )
    parser.add_argument("--quiet", action="store_true", help="print only warnings")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    from headway.cli import detach
    from headway.store.inheriting import load

    if not arguments.file:
        settings = {"out": "runs/run"} | settings
    if arguments.detach:
        words = [word for word in arguments.words if word != "--detach"]
        return detach.start(words, load(arguments.file, settings))
    headway.train(arguments.file, quiet=arguments.quiet, verbose=arguments.verbose, **settings)
    return 0
