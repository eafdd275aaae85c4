"""Recognise which trainer a job was written for, and convert it."""

from __future__ import annotations

import argparse
import re
from typing import Any

from headway.compat.convert import shell, trl_family
from headway.compat.convert.conversion import Conversion
from headway.compat.convert.trlx import trlx
from headway.compat.convert.verl import verl
from headway.config import documents
from headway.config.settings import flatten
from headway.errors import InputError
from headway.utils.arguments import accept_flags, given_flags


def convert(text: str, peer: str | None, devices: int | None) -> str:
    """Return a commented settings file for a launch script, a command or a YAML file. Raises InputError."""
    peer = peer or _recognise(text)
    if peer == "swift":
        words, variables = shell.command(text, r"^rlhf$|rlhf\.py$")
        conversion = Conversion("ms-swift", _swift_flags(words), devices or _devices(variables))
        trl_family.swift(conversion)
    elif peer in ("verl", "tinyzero"):
        words, _ = shell.command(text, r"main_(ppo|dapo)")
        conversion = Conversion("verl" if peer == "verl" else "TinyZero", _hydra_overrides(words), devices)
        verl(conversion)
    elif peer == "trl":
        conversion = Conversion("TRL", _yaml_settings(text), devices)
        trl_family.trl(conversion)
    else:
        conversion = Conversion("trlX", _yaml_settings(text), devices)
        trlx(conversion)
    return conversion.text()


def _recognise(text: str) -> str:
    if re.search(r"\bswift\s+rlhf\b|cli/rlhf\.py", text):
        return "swift"
    if re.search(r"main_(ppo|dapo)", text):
        if re.search(r"custom_reward_function|_per_gpu|use_kl_in_reward", text):  # these came after the fork
            return "verl"
        raise InputError("This is verl or TinyZero, whose defaults and rewards differ. Say which, with --peer.")
    if re.search(r"^method:", text, re.M):
        return "trlx"
    if re.search(r"^(model_name_or_path|num_generations):", text, re.M):
        return "trl"
    raise InputError(
        "This is no `swift rlhf` command, verl script, or TRL or trlX YAML that headway knows. Try --peer."
    )


def _yaml_settings(text: str) -> dict[str, Any]:
    return flatten(documents.parse_yaml(text, "The file"))


def _hydra_overrides(words: list[str]) -> dict[str, str]:
    """Return the settings in words such as `a.b=1` and `+a.c=2`."""
    given = {}
    for word in words:
        name, _, value = word.partition("=")
        given[name.lstrip("+")] = value
    return given


def _swift_flags(words: list[str]) -> dict[str, Any]:
    """Return the flags under their full names, since ms-swift takes any unique beginning of a name."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    accept_flags(parser, words)
    arguments, others = parser.parse_known_args(words)
    given: dict[str, list[str]] = {word: [] for word in others}  # so that they are listed as unsupported
    for name, values in given_flags(arguments):
        full_names = [flag for flag in trl_family.SWIFT_FLAGS if flag.startswith(name)]
        is_abbreviation = len(name) > 7 and len(full_names) == 1
        given[full_names[0] if is_abbreviation else name] = values
    return {name: _flag_value(values) for name, values in given.items()}


def _flag_value(values: list[str]) -> str | list[str]:
    if not values:
        return "true"
    return values[0] if len(values) == 1 else values


def _devices(variables: dict[str, str]) -> int | None:
    per_node = variables.get("NPROC_PER_NODE", "")
    nodes = variables.get("NNODES", "1")
    return int(per_node) * int(nodes) if per_node.isdecimal() and nodes.isdecimal() else None
