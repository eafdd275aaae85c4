"""Convert settings to what config.toml stores, and back.

A secret, or an object that TOML cannot hold, is stored as a marker. No command ever computes with a marker.
"""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from headway.errors import InputError
from headway.utils.text import REDACTED, credentials_in, redact

_OBJECT = "<an object from Python>"
_NONE = "<None>"
_FREE_FORM = ("args", "chat_template_args")  # where None is a value, and not a setting left at its default
# A model reads these, so they hold no secret.
_PROMPTS = ("system_prompt", "rubric", "chat_template", "chat_template_args", "stop")
_SECRET_NAME = re.compile(
    r"(?:(?:api|access|secret|private)_?(?:key|token)|(?:^|_)(?:auth|hf_token|auth_?token|bearer|cookie)"
    r"|authorization|secret|password|passwd|credentials?|webhook)$"
)
# `answer_key = "gold"` and `eos_token = "</s>"` are no secrets, but `openai_key = "Zx81…"` is.
_DOUBTFUL_NAME = re.compile(r"(?:key|token)$")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)[\w.~+/=-]{16,}|[\w.~+/=-]{24,}")


def secrets_in(settings: Any, name: str = "") -> set[str]:
    """Return the secrets that the settings hold, known by a setting's name or by the shape of its value."""
    if name in _PROMPTS or name.endswith("_env"):  # the latter hold the names of variables, not their values
        return set()
    if isinstance(settings, Mapping):
        inherited = name if _is_secret(name, "") else ""  # everything under a secret's name is secret
        return {x for key, inner in settings.items() for x in secrets_in(inner, inherited or str(key))}
    if isinstance(settings, list | tuple):
        return _secrets_in_list(settings, name)
    if not isinstance(settings, str) or not settings or REDACTED in settings:
        return set()
    if flag := re.fullmatch(r"(--[\w-]+)=(.+)", settings):
        return secrets_in(flag[2], flag[1])
    return credentials_in(settings) | ({settings} if _is_secret(name, settings) else set())


def _secrets_in_list(values: Iterable[Any], name: str) -> set[str]:
    """Return the secrets in a list. It may be a command line, in which a word is named by the flag before it."""
    secrets: set[str] = set()
    word_name = name
    for value in values:
        secrets |= secrets_in(value, word_name)
        is_flag = isinstance(value, str) and value.startswith("--")
        word_name = value if is_flag else name
    return secrets


def storable(value: Any, name: str = "", *, free_form: bool = False) -> Any:
    """Return settings as TOML can hold them, without secrets."""
    free_form = free_form or name in _FREE_FORM
    if isinstance(value, Mapping):
        inherited = name if name in _PROMPTS or name.endswith("_env") or _is_secret(name, "") else ""
        return {
            str(key): storable(inner, inherited or str(key), free_form=free_form)
            for key, inner in value.items()
            if inner is not None or free_form
        }
    if isinstance(value, list | tuple):
        secrets = secrets_in(value, name)
        return [storable(_without(inner, secrets), name, free_form=free_form) for inner in value]
    if value is None:
        return _NONE if free_form else None
    if isinstance(value, bool | int | float | datetime.date | datetime.time):
        return value
    if isinstance(value, str | os.PathLike) or not free_form:
        text = str(value)
        return redact(_without(text, secrets_in(text, name)))
    return _OBJECT


def restored(stored: dict[str, Any]) -> dict[str, Any]:
    """Return stored settings with each marker replaced by its value, which an environment variable gives.

    Raises InputError for a value that is not given.
    """
    missing: list[str] = []

    def restore(value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            return {key: restore(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [restore(inner, (*path, _label(inner, number))) for number, inner in enumerate(value)]
        if not isinstance(value, str):
            return value
        variable = re.sub(r"\W", "_", "_".join(("headway", *path)), flags=re.A).upper()
        if REDACTED in value and variable in os.environ:
            return os.environ[variable]
        if REDACTED in value:
            missing.append(f"{'.'.join(path)} was hidden as a secret. Put its value in the variable {variable}")
        elif value == _OBJECT:
            missing.append(f"{'.'.join(path)} was a Python object. Pass {path[0]} again")
        return None if value == _NONE else value

    settings = {name: restore(value, (name,)) for name, value in stored.items()}
    if missing:
        raise InputError("The run folder does not hold every setting that is needed. " + ". ".join(missing) + ".")
    return settings


def may_be_same(stored: Any, given: Any) -> bool:
    """Return whether two storable values agree wherever both are known. A secret may be replaced by another."""
    if isinstance(stored, dict) and isinstance(given, dict):  # 0.1.0 left None out
        return all(may_be_same(stored.get(key, _NONE), given.get(key, _NONE)) for key in {*stored, *given})
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(may_be_same, stored, given))
    if isinstance(stored, str) and isinstance(given, str):
        return _OBJECT in (stored, given) or _fits(stored, given) or _fits(given, stored)
    return bool(stored == given)


def _fits(hidden: str, text: str) -> bool:
    """Return whether `text` matches `hidden`, in which each redacted secret stands for anything."""
    pattern = ".*".join(re.escape(part) for part in hidden.split(REDACTED))
    return bool(re.fullmatch(pattern, text, re.S))


def is_credential(name: str, value: str) -> bool:
    """Return whether a value in the data is named like a secret and looks like one. A puzzle's `password` does not."""
    return bool(_RANDOM_LOOKING.fullmatch(value)) and _is_secret(name, "")


def _is_secret(name: str, value: str) -> bool:
    name = name.lower().replace("-", "_").replace(".", "_")
    return bool(_SECRET_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and _RANDOM_LOOKING.fullmatch(value)))


def _without(value: Any, secrets: set[str]) -> Any:
    if not isinstance(value, str):
        return value
    for secret in sorted(secrets, key=len, reverse=True):
        value = value.replace(secret, REDACTED)
    return value


def _label(element: object, number: int) -> str:
    """Return a list element's part of a setting's path: a reward's name, or anything else's index."""
    return str(element.get("name", number) if isinstance(element, dict) else number)
