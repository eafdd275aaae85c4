"""From a file, flags and keyword arguments to a checked Config."""

from __future__ import annotations

import difflib
import glob
import os
import re
import typing
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from headway.config import chat_template, documents, reasoning_gym
from headway.config.config import Config
from headway.config.streams import names_stream
from headway.config.tables import BUILTIN_REWARDS
from headway.config.teacher import Teacher
from headway.errors import InputError, did_you_mean
from headway.utils.text import shorten

Settings = dict[str, Any]

NAMED_TABLES = ("algorithm", "sampler", "curriculum", "sandbox")  # which may be given as just their name
_PATHS = {"data", "out", "cwd", "fork"}
_MODELS = {"model", "tokenizer", "teacher"}
_CODE = {"rewards", "use", "advantage", "loss", "tools", "agent", "gym", "environment"}
_OPAQUE = {
    "data",
    "sets",
    "args",
    "chat_template_args",
    "headers_env",
}  # the user's own structures, which hold no settings
_DATA_NAME = re.compile(
    r"hf:\S+|\S+\.py:[\w.]+|\S+\.(jsonl?|ndjson|csv|tsv|txt|parquet|pq|gz)|(\.{0,2}|~)/[a-z][\w./*-]*",
    re.IGNORECASE,
)
_PEER_NAMES = {
    "learning_rate": "optimizer.lr",
    "num_generations": "group_size",
    "max_completion_length": "sampling.max_new_tokens",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "peft_config": "lora",
    "lora_r": "lora.rank",
    "r": "lora.rank",
    "target_modules": "lora.targets",
    "encoding": "data_encoding",
    "output_dir": "out",
    "reward_funcs": "rewards",
    "beta": "kl.coef",
    "report_to": "trackers",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "episodes.max_turns",
}


def load(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any], name: str = "run") -> Config:
    """Return the file's settings with the overrides laid over them. Raises InputError."""
    return validate(gather(file, overrides, name))


def gather(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any], name: str = "run") -> Settings:
    """Like `load`, without checking them."""
    settings: Settings = {}
    if file is not None:
        settings = read_file(Path(file))
        name = Path(file).stem
    defaults = {"out": str(Path.cwd() / "runs" / name)}
    return overlay(defaults | settings, overrides)


def read_file(file: Path) -> Settings:
    """Return a file's settings, unchecked, with their paths made absolute. Raises InputError."""
    path = file.expanduser().absolute()
    return dict(_anchor(with_data_files(documents.read(path), path.parent), path.parent))


def overlay(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Lay overrides, whose paths are relative to the working directory, over settings."""
    lengths = {"steps", "epochs"}  # both set the run's length, so overriding one drops the other
    overridden = {key for key in lengths if overrides.get(key) is not None}
    if overridden:
        dropped = lengths - overridden
        settings = {key: value for key, value in settings.items() if key not in dropped}
    return _merge(settings, _anchor(overrides, Path.cwd()))


def with_data_files(settings: Settings, base: Path) -> Settings:
    """Read a list of strings in `data` or `eval.data` as files if it names any, as a settings file or a flag means it.

    In Python such a list stays a list of prompts, and files are given as Paths.
    """
    data = settings.get("data")
    is_strings = isinstance(data, list) and all(isinstance(item, str) for item in data)
    if data and is_strings and any(names_data(item, base) for item in data):
        settings = settings | {"data": dict(Counter(data))}
    if isinstance(settings.get("eval"), dict) and "data" in settings["eval"]:
        settings = settings | {"eval": settings["eval"] | with_data_files({"data": settings["eval"]["data"]}, base)}
    if isinstance(settings.get("eval"), dict) and isinstance(sets := settings["eval"].get("sets"), dict):
        sets = {name: with_data_files({"data": data}, base)["data"] for name, data in sets.items()}
        settings = settings | {"eval": settings["eval"] | {"sets": sets}}
    return settings


def names_data(text: str, base: Path) -> bool:
    """Return whether a string names a data file or a data set, rather than being a prompt."""
    if _DATA_NAME.fullmatch(text):
        return True
    path = os.path.join(base, os.path.expanduser(text)) if "\0" not in text else ""
    is_saved = any(os.path.isfile(os.path.join(path, name)) for name in ("state.json", "dataset_dict.json"))
    is_pattern = bool(re.fullmatch(r"[\w./*-]*[a-z][\w./*-]*", text)) and "*" in text
    return os.path.isfile(path) or is_saved or (is_pattern and any(glob.iglob(text, root_dir=base)))


def validate(settings: Settings) -> Config:
    """Check the settings and fill in their defaults. Raises InputError, with one line for each problem."""
    try:
        return Config.model_validate(settings).resolved()
    except ValidationError as error:
        problems = error.errors()
        unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        raise InputError("\n".join(dict.fromkeys(_explain(problem) for problem in unknown or problems))) from None


def fields(table: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every setting under its dotted name, tables included."""
    for name, info in table.model_fields.items():
        yield prefix + name, info
        if inner := table_of(info):
            yield from fields(inner, f"{prefix}{name}.")


def table_of(info: FieldInfo) -> type[BaseModel] | None:
    """Return the class of the table that a setting holds, or None if it is a plain value."""
    options = (info.annotation, *typing.get_args(info.annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return nested settings under dotted names. Structures of the user's own, such as `args`, stay whole."""
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key not in _OPAQUE:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _merge(below: Settings, above: Mapping[str, Any]) -> Settings:
    merged = dict(below)
    for key, value in above.items():
        under = merged.get(key)
        if key in NAMED_TABLES and isinstance(under, str):
            under = {"name": under}
        if key == "teacher" and isinstance(under, str):
            under = Teacher.table_of(under)
        if isinstance(value, dict) and isinstance(under, dict) and key != "data":
            merged[key] = under | value if key == "sets" else _merge(under, value)
        else:
            merged[key] = value
    return merged


def _anchor(value: Any, base: Path, key: str = "") -> Any:
    """Turn config classes into dicts, and make every path absolute."""
    if isinstance(value, BaseModel):
        value = {name: getattr(value, name) for name in value.model_fields_set}
    if isinstance(value, os.PathLike):
        return _absolute(value, base)
    if key == "sets" and isinstance(value, Mapping):
        return {name: _anchor(data, base, "data") for name, data in value.items()}
    if key == "data" and _lists_paths(value):
        value = Counter(value)
    if isinstance(value, Mapping) and key == "data" and all(isinstance(x, int | float) for x in value.values()):
        return {_anchor(name, base, key): weight for name, weight in value.items()}
    if key == "teacher" and isinstance(value, Mapping) and value.get("url"):  # its model is a name on that server
        return dict(value)
    if isinstance(value, Mapping) and key not in (*_OPAQUE, "judge"):  # a judge's model is a name on its server
        if key == "mcp" and "command" in value:
            value = {"cwd": "."} | dict(value)
        return {name: _anchor(x, base, "environment" if key == "environments" else name) for name, x in value.items()}
    if isinstance(value, list | tuple) and key in ("rewards", "tools", "mcp", "command"):
        return [_anchor(inner, base, key) for inner in value]
    if isinstance(value, str):
        return _anchor_string(value, base, key)
    return value


def _anchor_string(value: str, base: Path, key: str) -> str:
    """Make a string absolute if, as the value of the setting `key`, it is a path or a "file.py:name"."""
    if not value or value.startswith(("<", "hf:", reasoning_gym.PREFIX)):
        return value
    if key == "chat_template" and not chat_template.is_jinja(value):
        return _absolute(value, base)
    source, _, name = value.rpartition(":")
    is_stream = key == "data" and names_stream(value, base)
    if (key in _CODE or is_stream) and source.endswith(".py"):
        return f"{_absolute(source, base)}:{name}"
    if is_stream:
        return value
    may_be_model = key in _MODELS or (key in ("rewards", "use") and not source and value not in BUILTIN_REWARDS)
    if key in _PATHS or (may_be_model and (value.startswith((".", "~")) or os.path.isdir(base / value))):
        return _absolute(value, base)
    return value


def _absolute(path: str | os.PathLike[str], base: Path) -> str:
    return os.path.abspath(base / Path(path).expanduser())


def _lists_paths(value: object) -> bool:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in value):
        return False
    return any(isinstance(item, os.PathLike) for item in value)


def _suggest(name: str, known: list[str]) -> str:
    """Return the question that points from an unknown setting to the likeliest known ones, or nothing."""
    table, _, leaf = name.rpartition(".")
    siblings = [other for other in known if other.rpartition(".")[0] == table] if table else []
    if near := difflib.get_close_matches(leaf, [other.rpartition(".")[2] for other in siblings], n=1, cutoff=0.8):
        return f' Did you mean "{table}.{near[0]}"?'
    if leaf in _PEER_NAMES:
        return f' Did you mean "{_PEER_NAMES[leaf]}"?'
    moved = [other for other in known if other.rpartition(".")[2] == leaf]
    # Every run has an optimizer, and few have a critic: `lr` is the optimizer's.
    usual = [other for other in moved if Config.model_fields[other.partition(".")[0]].default not in (None, [])]
    if moved:
        return " Did you mean " + " or ".join(f'"{other}"' for other in usual or moved) + "?"
    return did_you_mean(name, known)


def _explain(problem: Mapping[str, Any]) -> str:
    """Turn one of pydantic's validation errors into a sentence that names the setting."""
    known = [name for name, _ in fields()]
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return f'There is no setting "{name}".{_suggest(name, known) or " `headway train --help` lists them."}'
    while name and name not in known:  # pydantic appends the member of a union that it tried
        name = name.rpartition(".")[0]
    if problem["type"] == "missing":
        return f'The setting "{name}" is missing. {dict(fields())[name].description}'
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] != "value_error":
        given = "" if name.startswith("notify") else f", not {shorten(repr(problem['input']), 60)}"
        message = f"{message.removeprefix('Input ')}{given}"
    if not message.endswith((".", "?")):
        message += "."
    return f"{name}: {message}" if name else message
