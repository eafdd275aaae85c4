"""Make text from users and models safe to print or store."""

from __future__ import annotations

import os
import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile(r"(?:^|_)(?:API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|WEBHOOK)(?:_|$)", re.I)
_CREDENTIAL = re.compile(
    r"\b(?:hf_|gh[pousr]_)[A-Za-z0-9]{16,}\b"
    r"|\b(?:sk|xox[abp])-(?=[\w-]*[A-Z0-9])[\w-]{16,}"
    r"|\bAKIA[0-9A-Z]{16}"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}"
    r"|(?<=://)[^\s/@:]{1,200}:[^\s/@]{1,200}(?=@)"
)
_IN_QUERY = re.compile(r"[?&](?:[\w-]*(?:key|token|secret|password|signature)|sig)=([^\s\"'&,;)]{6,})", re.I)
_ASSIGNMENT = re.compile(
    r"""(?:api[_-]?key|secret|password|(?:access|auth)[_-]?token)["']?\s?[=:]\s?["']?([^\s"'&,;()]{6,}+)(?!\()""", re.I
)
_SHORTEST_SECRET = 6  # anything shorter turns up in ordinary text
_SHORTEST_GUESS = 8  # of a variable that only its name marks as secret
REDACTED = "[redacted]"

_secrets: set[str] = set()


def printable(text: str) -> str:
    """Show control characters as escapes, so that the text cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def keep_secret(*values: str) -> None:
    """Have `redact` hide these values in this process from now on."""
    _secrets.update(value.strip() for value in values if len(value.strip()) >= _SHORTEST_SECRET)


def known_secrets() -> frozenset[str]:
    """Return the values given to `keep_secret`, and those of environment variables that are named like secrets."""
    named = {value.strip() for name, value in os.environ.items() if is_secret_variable(name, value)}
    return frozenset(_secrets | named)


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable is named like a secret, and long enough to be one."""
    return bool(_SECRET_NAME.search(name)) and len(value.strip()) >= _SHORTEST_GUESS


def redact(text: str) -> str:
    """Hide the known secrets and change nothing else, so that it suits a model's own words."""
    for secret in sorted(known_secrets(), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def credentials_in(text: str) -> set[str]:
    """Return what can only be a credential: a provider's token, or a password or key inside a URL."""
    return {*_CREDENTIAL.findall(text), *_IN_QUERY.findall(text)}


def scrub(text: str) -> str:
    """Hide the known secrets, and whatever looks like one. For the output of programs, whose secrets are not known."""
    text = _CREDENTIAL.sub(REDACTED, redact(text))
    for pattern in (_IN_QUERY, _ASSIGNMENT):
        text = pattern.sub(lambda match: match[0].removesuffix(match[1]) + REDACTED, text)
    return text


def safe(text: str) -> str:
    """Return the text as it may appear in a log or on a terminal."""
    return printable(redact(text))


def shorten(text: str, limit: int) -> str:
    """Shorten a text that is to be shown. Secrets go first, since half of one would no longer be recognised."""
    return text if len(text) <= limit else cut_middle(redact(text), limit)


def cut_middle(text: str, limit: int) -> str:
    """Cut the middle out of a text longer than the limit, and change nothing else. For what a model will read."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} … {text[len(text) - half :]}"


def summarize(error: BaseException) -> str:
    """Return an error's type and the start of its message, on one line."""
    try:
        text = " ".join(redact(str(error))[:2000].split())[:400]
    except Exception:  # a user's exception may be unprintable
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def fenced(text: str) -> str:
    """Return the text as a Markdown block that nothing in it can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}text\n{text}\n{fence}"


def duration(seconds: float) -> str:
    """Return a length of time for a message, in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.1f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def gigabytes(size: float) -> str:
    """Return a number of bytes for a message, in GB, or in MB if it is under one GB."""
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"
