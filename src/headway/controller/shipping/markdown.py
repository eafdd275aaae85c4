"""Put a user's text into a page that others will read: as text, and without what is private."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from headway.utils.text import REDACTED, credentials_in, printable, redact


def public(value: Any) -> Any:
    """Return a text, or each text in some settings, without secrets and with `~` for the home folder."""
    if isinstance(value, dict):
        return {key: public(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [public(inner) for inner in value]
    if not isinstance(value, str):
        return value
    text = redact(value)
    for credential in credentials_in(text):
        text = text.replace(credential, REDACTED)
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![\w.]){re.escape(home)}(?![\w-])", "~", text) if home else text


def short_name(name: str) -> str:
    """Return a hub name as it is, and of a path or a URL only the last part."""
    if not (name.startswith(("/", "~", ".")) or "://" in name):
        return name
    path = name.partition("?")[0] if "://" in name else name
    return path.rstrip("/").rpartition("/")[2]


def code(text: object) -> str:
    """Return the text as inline code for a table's cell, which nothing in it can close."""
    words = printable(" ".join(public(str(text)).split())).replace("|", "\\|")
    ticks = "`" * (_longest_ticks(words) + 1)
    return f"{ticks} {words} {ticks}" if "`" in words or not words else f"`{words}`"


def block(text: str, language: str) -> str:
    """Return the text as a block of code that nothing in it can close."""
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of cells that are already Markdown."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
