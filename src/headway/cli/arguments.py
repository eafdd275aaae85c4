"""Arguments that several commands take."""

from __future__ import annotations

import argparse
from typing import Any

RUN = "the folder that `out` named"
VERBOSE = "also print a trace of what the controller does"
CHECKPOINT: dict[str, Any] = {"default": "last", "metavar": "WHICH", "help": '"last" (the default), "best" or a step'}


def positive(word: str) -> float:
    number = float(word)
    if not 0 < number < 1e6:
        raise argparse.ArgumentTypeError("should be a number above 0")
    return number
