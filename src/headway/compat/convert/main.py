"""Tell whose job a text is, and convert it."""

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
    """Return a commented settings file. Raises InputError."""
    peer = peer or _recognise(text)
    if peer == "swift":
        words, variables = shell.command(text, r"^rlhf$|rlhf\.py$")
        sheet = Conversion("ms-swift", _flags(words), devices or _devices(variables))
        trl_family.swift(sheet)
    elif peer in ("verl", "tinyzero"):
        words, _ = shell.command(text, r"main_(ppo|dapo)")
        given = {name.lstrip("+"): value for name, _, value in (word.partition("=") for word in words)}
        verl(sheet := Conversion("verl" if peer == "verl" else "TinyZero", given, devices))
    else:
        given = flatten(documents.parse_yaml(text, "The file"))
        sheet = Conversion("TRL" if peer == "trl" else "trlX", given, devices)
        (trl_family.trl if peer == "trl" else trlx)(sheet)
    return sheet.text()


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


def _flags(words: list[str]) -> dict[str, Any]:
    """ms-swift takes any unique beginning of a flag's name."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    accept_flags(parser, words)
    arguments, others = parser.parse_known_args(words)
    given: dict[str, list[str]] = {word: [] for word in others}  # so that they are listed as unsupported
    for name, values in given_flags(arguments):
        whole = [flag for flag in trl_family.SWIFT_FLAGS if flag.startswith(name) and len(name) > 7]
        given[whole[0] if len(whole) == 1 else name] = values
    return {name: own[0] if len(own) == 1 else own or "true" for name, own in given.items()}


def _devices(variables: dict[str, str]) -> int | None:
    each, nodes = variables.get("NPROC_PER_NODE", ""), variables.get("NNODES", "1")
    return int(each) * int(nodes) if each.isdecimal() and nodes.isdecimal() else None
