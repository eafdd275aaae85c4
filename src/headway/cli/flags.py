"""Dotted flags, such as `--optimizer.lr 1e-5`, as settings."""

from __future__ import annotations

import textwrap
import tomllib
from collections.abc import Sequence
from typing import Any

from headway.core.errors import InputError

_NAMED = ("algorithm", "sampler")  # tables that may be given as just their name
_LISTS = ("rewards", "tools", "mcp", "trackers")  # of tables, whose keys are given inline


def parse(words: Sequence[str]) -> dict[str, Any]:
    """A flag with no value is true. Several values, or the flag again, make a list. `[...]` and `{...}` are TOML."""
    given: dict[str, list[Any]] = {}
    values: list[Any] | None = None
    for word in words:
        if word.startswith("--") and word[2:3].isalpha():
            name, equals, value = word[2:].partition("=")
            values = given.setdefault(name.replace("-", "_"), [])
            values += [_value(value)] if equals else []
        elif values is None:
            raise InputError(f'"{word}" is not expected here. Give a setting as --name VALUE.')
        else:
            values.append(_value(word))
    settings: dict[str, Any] = {}
    for name, values in given.items():
        table, (*tables, key) = settings, name.split(".")
        for part in tables:
            if part in _NAMED and isinstance(table.get(part), str):
                table[part] = {"name": table[part]}
            if not isinstance(table := table.setdefault(part, {}), dict):
                raise InputError(f"--{name} clashes with --{part}. Give only one.")
        value_ = values if len(values) > 1 else values[0] if values else True
        if key in _NAMED and isinstance(table.get(key), dict) and isinstance(value_, str):
            value_ = table[key] | {"name": value_}
        table[key] = value_
    return settings


def _value(word: str) -> Any:
    """The schema reads numbers and booleans from text, so `007` stays text where text is wanted."""
    if word.startswith(("[", "{")):
        try:
            return tomllib.loads(f"value = {word}")["value"]
        except tomllib.TOMLDecodeError:
            pass
    return word


def reference() -> str:
    from headway.core.settings import fields

    lines = ["settings, each also a key of the TOML file:"]
    for name, info in fields():
        if info.description:
            table, dot, key = name.partition(".")
            flag = f"  {{ {key} = … }}" if dot and table in _LISTS else f"--{name}"
            default = (
                "" if info.is_required() or info.default in (None, [], {}) or name == "out" else f" [{info.default}]"
            )
            text = textwrap.fill(
                f"{info.description}{default}", 100, initial_indent=" " * 32, subsequent_indent=" " * 32
            )
            lines.append(f"  {flag:29} {text.lstrip()}")
    return "\n".join(lines)
