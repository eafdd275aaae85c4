"""Read dotted flags, such as `--optimizer.lr 1e-5`, as settings."""

from __future__ import annotations

import argparse
import re
import textwrap
import tomllib
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headway.errors import InputError
from headway.utils.arguments import accept_flags, given_flags

_SETTINGS_FILES = (".toml", ".yaml", ".yml")
_FREE_FORM = re.compile(r"^(chat_template_args|judge\.args|images\.processor)\.")  # tables with no schema
_NUMBER = re.compile(r"-?\d+(\.(0|\d*[1-9]))?([eE][-+]?\d+)?")  # but not 1.10, which may be a version
_LISTS = ("rewards", "tools", "mcp", "trackers")  # of tables, whose keys are given inline


def parse(
    words: Sequence[str], parser: argparse.ArgumentParser | None = None, into: argparse.Namespace | None = None
) -> dict[str, Any]:
    """Return the settings among the words. The parser's own arguments go to `into`. Raises InputError.

    A flag with no value is true. Several values, or the flag again, make a list. `[...]` and `{...}` are TOML.
    """
    from headway.config.settings import with_data_files

    parser = parser or argparse.ArgumentParser()
    accept_flags(parser, words, _takes_several)
    arguments, others = parser.parse_known_args(words, into)
    if others:
        raise InputError(f'"{others[0]}" is not expected here. Give a setting as --name VALUE.')
    given: dict[str, list[Any]] = {}
    set_names = _set_names(words)
    for name, values in given_flags(arguments):
        # A flag that takes a list, or nothing, cannot tell the settings file behind it from a value.
        lacks_file = hasattr(arguments, "file") and arguments.file is None
        if lacks_file and values and values[-1].lower().endswith(_SETTINGS_FILES):
            arguments.file = values.pop()
        free_form = bool(_FREE_FORM.search(name))
        given.setdefault(set_names.get(name, name), []).extend(_value(word, free_form=free_form) for word in values)
    return with_data_files(_nested(given), Path.cwd())


def _set_names(words: Sequence[str]) -> dict[str, str]:
    """Return the flags that name held-out sets as they were typed. In any other flag, "-" stands for "_"."""
    typed = [word[2:].partition("=")[0] for word in words if word.startswith("--eval.sets.")]
    return {name.replace("-", "_"): name for name in typed}


def _takes_several(name: str) -> bool:
    """Return False for a setting that is one number, word or flag, so that what follows it is the command's own."""
    from headway.config.settings import NAMED_TABLES, fields

    def is_single(kind: Any) -> bool:
        if typing.get_origin(kind) is typing.Annotated:
            return is_single(typing.get_args(kind)[0])
        if typing.get_origin(kind) in (typing.Union, types.UnionType):
            return all(map(is_single, typing.get_args(kind)))
        return kind in (int, float, bool, str, Path, types.NoneType) or typing.get_origin(kind) is typing.Literal

    if name in NAMED_TABLES:
        return False
    info = dict(fields()).get(name)
    return info is None or not is_single(info.annotation)


def _nested(given: dict[str, list[Any]]) -> dict[str, Any]:
    """Turn dotted names into nested tables. `--algorithm ppo` beside `--algorithm.lam 1` becomes that table's name."""
    from headway.config.settings import NAMED_TABLES

    settings: dict[str, Any] = {}
    for name, values in given.items():
        *path, key = name.split(".")
        table = settings
        for part in path:
            if part in NAMED_TABLES and isinstance(table.get(part), str):
                table[part] = {"name": table[part]}
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise InputError(f"--{name} clashes with --{part}. Give only one.")
        value = _combined(values)
        if key in NAMED_TABLES and isinstance(table.get(key), dict) and isinstance(value, str):
            value = table[key] | {"name": value}
        table[key] = value
    return settings


def _combined(values: list[Any]) -> Any:
    if not values:
        return True
    return values[0] if len(values) == 1 else values


def _value(word: str, *, free_form: bool) -> Any:
    """Return the value that a word stands for, which is mostly the word itself.

    The schema reads numbers and booleans from text, so `007` stays text where text is wanted. A `free_form` table
    has no schema, so they are read here: a template would take the text "false" for true.
    """
    if free_form and word.lower() in ("true", "false"):
        return word.lower() == "true"
    if word.startswith(("[", "{")) or (free_form and _NUMBER.fullmatch(word)):
        try:
            return tomllib.loads(f"value = {word}")["value"]
        except tomllib.TOMLDecodeError:
            pass
    return word


def reference() -> str:
    """Return the list of settings that `headway train --help` shows."""
    from headway.config.settings import fields

    lines = ["settings, each also a key of the TOML file:"]
    indent = " " * 32
    for name, info in fields():
        if not info.description:
            continue
        table, dot, key = name.partition(".")
        flag = f"  {{ {key} = … }}" if dot and table in _LISTS else f"--{name}"
        description = info.description
        has_default = not info.is_required() and info.default not in (None, [], {})
        if has_default and name != "out":
            description += f" [{info.default}]"
        text = textwrap.fill(description, 100, initial_indent=indent, subsequent_indent=indent)
        lines.append(f"  {flag:29} {text.lstrip()}")
    return "\n".join(lines)
