"""What the journal keeps of a row's other columns: JSON of a bounded size, without secrets."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from headway.picture import Picture
from headway.store.settings import is_credential
from headway.utils.text import REDACTED, credentials_in, cut_middle, printable

LONGEST_ROW = 1_000_000  # characters of JSON, in all of a row's columns
_LONGEST_DESCRIPTION = 1000


def storable(columns: Mapping[str, Any], secrets: frozenset[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the columns as JSON data and Pictures, and the names of those that are not exactly as the row had them.

    A secret is redacted, and a value that JSON lacks is described in a string. If the row is too long, so are its
    longest columns.
    """
    stored = {}
    inexact = []
    for name, value in columns.items():
        converter = _Converter(secrets)
        stored[str(name)] = converter.convert(value, str(name))
        if not converter.exact:
            inexact.append(str(name))

    texts = {name: json.dumps(value, default=str) for name, value in stored.items()}
    length = sum(map(len, texts.values()))
    for name in sorted(texts, key=lambda name: -len(texts[name])):
        if length <= LONGEST_ROW or len(texts[name]) <= _LONGEST_DESCRIPTION:
            break
        stored[name] = cut_middle(texts[name], _LONGEST_DESCRIPTION)
        length -= len(texts[name]) - _LONGEST_DESCRIPTION
        inexact.append(name)
    return stored, list(dict.fromkeys(inexact))


class _Converter:
    """Converts one column's value, and notes whether anything was lost."""

    def __init__(self, secrets: frozenset[str]) -> None:
        self._secrets = secrets
        self.exact = True

    def convert(self, value: Any, name: str) -> Any:
        if value is None or type(value) in (bool, int, float) or isinstance(value, Picture):
            return value
        if type(value) is str:
            return self._without_secrets(value, name)
        if isinstance(value, list | tuple):
            self.exact &= type(value) is list
            return [self.convert(inner, name) for inner in value]
        if isinstance(value, dict):
            self.exact &= all(type(key) is str for key in value)
            return {self.convert(str(key), ""): self.convert(inner, str(key)) for key, inner in value.items()}
        self.exact = False
        description = f"<{len(value)} bytes>" if isinstance(value, bytes) else printable(str(value))
        return cut_middle(self._without_secrets(description, name), _LONGEST_DESCRIPTION)

    def _without_secrets(self, text: str, name: str) -> str:
        found = {secret for secret in self._secrets if secret in text} | credentials_in(text)
        if is_credential(name, text):
            found.add(text)
        for secret in sorted(found, key=len, reverse=True):
            text = text.replace(secret, REDACTED)
            self.exact = False
        return text
