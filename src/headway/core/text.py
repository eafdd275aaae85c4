"""Make text from users and models safe to print or store."""

from __future__ import annotations

import os
import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile(r"(?:^|_)(?:API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|WEBHOOK)(?:_|$)", re.I)
_SECRET_SHAPES = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|xox[abp]-)[\w-]{16,}"
    r"|\bAKIA[0-9A-Z]{16}"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}"
    r"|(?<=://)[^\s/@:]{1,200}:[^\s/@]{1,200}(?=@)"
)
_SECRET_ASSIGNMENT = re.compile(
    r"""((?:api[_-]?key|secret|password|(?:access|auth|[?&])[_-]?token|[?&](?:key|sig)|signature)["']?\s?[=:]\s?["']?)[^\s"'&,;)]{6,}""",
    re.I,
)
_SHORTEST_SECRET = 8
SECRET_VARIABLES = "HEADWAY_HIDE"  # names more variables whose values are to be hidden


def printable(text: str) -> str:
    """Show control characters as escapes, so that the text cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def redact(text: str) -> str:
    """Hide the values of secret-looking environment variables, and anything shaped like a credential."""
    named = os.environ.get(SECRET_VARIABLES, "").split()
    for name, value in os.environ.items():
        if len(value := value.strip()) >= _SHORTEST_SECRET and (name in named or _SECRET_NAME.search(name)):
            text = text.replace(value, "[redacted]")
    return _SECRET_ASSIGNMENT.sub(r"\1[redacted]", _SECRET_SHAPES.sub("[redacted]", text))


def safe(text: str) -> str:
    """Return the text as it may appear in a log or on a terminal."""
    return printable(redact(text))


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a text longer than the limit."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {text[-(limit // 2) :]}"


def fenced(text: str) -> str:
    """Return the text as a Markdown block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def gigabytes(size: float) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"
