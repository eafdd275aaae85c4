"""Read a provider's answer. All speak OpenAI's API, and each has its own ways to say no."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headway.rewards.judge.prompt import VerdictError
from headway.runtime.remote import DownError
from headway.utils.text import scrub, shorten

_NO_QUOTA = re.compile(
    r"insufficient_quota"  # OpenAI, Azure
    r"|PerDay|limit: 0\b"  # Gemini, whose limit for a minute has the same words otherwise
    r"|credit balance is too low|specified (workspace )?API usage limits"  # Anthropic
    r"|free-models-per-day"  # OpenRouter
)
_NEVER_FITS = "Request too large"  # OpenAI's 429 for one request that is over the limit for a minute
_ASKED_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')  # Gemini
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class BusyError(Exception):
    """The server is rate-limiting us. `seconds` is how long it asked us to wait, or 0."""

    def __init__(self, words: str, seconds: float) -> None:
        super().__init__(words)
        self.seconds = seconds


class QuotaError(Exception):
    """The account has nothing left to spend, so waiting would not help."""


class RefusedError(VerdictError):
    """The server is up, and will not take this request."""


class StatusError(DownError):
    """The server answered with the status of an error."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A chat completion."""

    text: str
    prompt_tokens: int
    completion_tokens: int
    from_ollama: bool

    def has_cut(self, characters: int) -> bool:
        """Return whether the server seems to have read only part of a prompt of this length, as Ollama silently does.

        It keeps its whole context or half of that, which is a power of two unless someone chose otherwise.
        """
        tokens = self.prompt_tokens
        is_a_context = tokens >= 500 and abs(tokens - 2 ** round(math.log2(tokens))) <= 4
        return is_a_context and characters > tokens * (4 if self.from_ollama else 6)


def read(status: int, headers: Mapping[str, str], data: bytes) -> Answer:
    """Raises BusyError, QuotaError, RefusedError or DownError."""
    text = data.decode(errors="replace")
    body: Any = None
    with contextlib.suppress(*_MALFORMED):
        body = json.loads(text)
        body = body[0] if isinstance(body, list) else body  # Gemini's errors
    if status == 200:
        with contextlib.suppress(*_MALFORMED):  # OpenRouter's errors, once the model has begun
            body = body if "error" in body else body["choices"][0] if body["choices"][0].get("error") else body
            status = int(body["error"]["code"])
    if status != 200:
        raise _error(status, headers, text, body)
    try:
        usage = body.get("usage") or {}
        return Answer(
            text=_text_of(body["choices"][0]["message"].get("content")),
            prompt_tokens=int(usage.get("prompt_tokens") or 0),
            completion_tokens=int(usage.get("completion_tokens") or 0),
            from_ollama=body.get("system_fingerprint") == "fp_ollama",
        )
    except _MALFORMED:
        raise DownError(f"answered with something other than a chat completion ({_excerpt(text)})") from None


def _text_of(content: Any) -> str:
    """A thinking model may have no content, or with Mistral a list in which only some parts are the answer."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return str(content or "")


def _error(status: int, headers: Mapping[str, str], text: str, body: Any) -> Exception:
    words = text
    with contextlib.suppress(*_MALFORMED):
        message = body.get("error", body)["message"]
        words = message if isinstance(message, str) else text
    said = f"answered {status} ({_excerpt(words)})"
    must_pay = status == 402 and "retry-after" not in headers
    if must_pay or (status in (400, 403, 429) and _NO_QUOTA.search(text)):
        return QuotaError(f"has no quota left: it {said}")
    if status in (402, 429) and _NEVER_FITS not in text:
        return BusyError(said, _asked_delay(headers, text))
    was_moderated = status == 403 and "flagged" in text
    return RefusedError(said) if status in (400, 413, 422, 429) or was_moderated else StatusError(said)


def _asked_delay(headers: Mapping[str, str], text: str) -> float:
    if (milliseconds := headers.get("retry-after-ms", "")).isdecimal():
        return float(milliseconds) / 1000
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return float(seconds)
    return float(found[1]) if (found := _ASKED_DELAY.search(text)) else 0.0


def _excerpt(text: str) -> str:
    return shorten(" ".join(scrub(text[:4000]).split()), 300)
