"""Settings files, in TOML or YAML."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path
from typing import Any

from headway.core.encoding import open_text
from headway.core.errors import InputError

LARGEST_FILE = 1 << 20
_MOST_VALUES, _DEEPEST = 100_000, 100


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise InputError(f"There is no settings file {path}.")
        if path.stat().st_size <= LARGEST_FILE:
            with open_text(path) as file:
                if len(text := file.read(LARGEST_FILE + 1)) <= LARGEST_FILE:
                    return text
    except (OSError, EOFError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    raise InputError(f"{path} is over 1 MB, too large for a settings file. Is it the data?")


def read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".yaml", ".yml"):
        return parse_yaml(read_text(path), str(path))
    try:
        return _bounded(tomllib.loads(read_text(path)), str(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def parse_yaml(text: str, name: str) -> dict[str, Any]:
    """Only true and false are flags, and 007 is text, unlike in YAML 1.1."""
    import yaml

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if isinstance(key.value, str)]
            if len(set(keys)) < len(keys):
                raise InputError(
                    f"{name}, near line {node.start_mark.line + 1}, gives {max(keys, key=keys.count)} twice."
                )
            return super().construct_mapping(node, deep)

    kinds = {
        "bool": "[Tt]rue|[Ff]alse",
        "null": "~|null|",
        "int": r"[-+]?(0|[1-9][\d_]*)",
        "float": r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?",
    }
    for kind, expression in kinds.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{kind}", re.compile(f"^(?:{expression})$"), None)
    try:
        document = yaml.load(text, Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(document, dict):
        raise InputError(f"{name} should hold settings, as `name: value` lines.")
    return _bounded({str(key): value for key, value in document.items()}, name)


def _bounded(document: dict[str, Any], name: str) -> dict[str, Any]:
    """YAML's aliases can make a small file stand for an endless one."""
    level, count = list[Any]([document]), 0
    for _ in range(_DEEPEST):
        containers = [value for value in level if isinstance(value, dict | list)]
        if (count := count + sum(map(len, containers))) > _MOST_VALUES:
            break
        if not (level := [x for value in containers for x in (value.values() if isinstance(value, dict) else value)]):
            return document
    raise InputError(f"{name} holds over {_MOST_VALUES:,} values, or is nested over {_DEEPEST} deep.")
