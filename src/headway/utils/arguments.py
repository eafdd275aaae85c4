"""Have argparse read flags whose names are not known beforehand: dotted settings, and another trainer's options."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any


class _Collect(argparse.Action):
    """Add a flag's values to `namespace.flags`, in the order given."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if values is None:
            values = []
        elif not isinstance(values, list):
            values = [values]
        given = vars(namespace).setdefault("flags", [])
        given.append((self.dest, values))


def accept_flags(
    parser: argparse.ArgumentParser, words: Sequence[str], takes_several: Callable[[str], bool] = lambda name: True
) -> None:
    """Add every `--name` among the words that the parser does not have already. `given_flags` returns their values."""
    parser.allow_abbrev = False
    # Of words that begin with "-", argparse takes only plain numbers for values. Make it take "-1e-3" and "---" too.
    parser._negative_number_matcher = re.compile(r"-(?!-[^\W\d_]|h$)")
    for flag in dict.fromkeys(word.partition("=")[0] for word in words):
        if re.fullmatch(r"--[^\W\d_]\S*", flag):
            name = flag[2:].replace("-", "_")
            nargs = "*" if takes_several(name) else "?"
            try:
                parser.add_argument(
                    flag, dest=name, nargs=nargs, action=_Collect, default=argparse.SUPPRESS, help=argparse.SUPPRESS
                )
            except argparse.ArgumentError:  # one of the command's own
                continue


def given_flags(namespace: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Return each use of an accepted flag: its name, with `_` for `-`, and its values."""
    return list(getattr(namespace, "flags", []))
