"""`headway export`."""

from __future__ import annotations

import argparse
from typing import Any

import headway
from headway.cli.arguments import CHECKPOINT, RUN, VERBOSE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument("--merge", action="store_true", help="merge the adapter into its base model")
    parser.add_argument("--model", metavar="FOLDER", help="where the model that the run began with is now")
    parser.add_argument("--checkpoint", **CHECKPOINT)
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of a whole model"
    )
    parser.add_argument("--push", metavar="OWNER/NAME", help="also upload it to the Hugging Face hub, as private")
    parser.add_argument("--public", action="store_true", help="let everyone see what --push uploads")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE)


def run(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    headway.export(
        arguments.run,
        arguments.out,
        merge=arguments.merge,
        checkpoint=arguments.checkpoint,
        dtype=arguments.dtype,
        model=arguments.model,
        push=arguments.push,
        public=arguments.public,
        verbose=arguments.verbose,
    )
