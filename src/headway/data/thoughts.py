"""Split a completion into its thought and its answer, in the format of the model that wrote it.

This runs in the controller, so it only searches for fixed markers, in time linear in the text. A tokenizer's
`response_template` supplies markers, but its patterns are not run: they may take a cut-off thought for the answer.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class _Tags(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # a word after the opening tag that is no part of the thought


_THINK = _Tags("<think>", "</think>")
_KNOWN_TAGS = (
    _Tags("<|channel>", "<channel|>", label="thought"),  # Gemma 4
    _Tags("<seed:think>", "</seed:think>"),
    _Tags("[THINK]", "[/THINK]"),  # Mistral
    _THINK,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Split:
    """A completion that follows its model's format for thoughts. Other special tokens are still in its parts."""

    thought: str
    answer: str
    thought_end: int  # where in the completion its last thought ends
    tagged: str  # the whole completion, with its thought in <think> tags


class ThoughtFormat(ABC):
    """How one model marks its thoughts."""

    special: bool  # whether the markers are special tokens, without which thought and answer would run together

    @abstractmethod
    def split(self, text: str, before: str, *, prefilled: bool = False) -> Split | None:
        """Return the parts of a completion, or None if it is all answer. It may have been cut off anywhere.

        `before` is the end of the prompt, which may open the thought. If `prefilled`, it is instead the beginning of
        the assistant's message, which the completion continues.
        """

    @abstractmethod
    def enclose(self, thought: str, before: str) -> str | None:
        """Return what the model writes ahead of its answer to have this thought, or None if `before` rules one out."""


def format_of(tokenizer: Any) -> ThoughtFormat:
    """Return the format that the tokenizer or its chat template has markers for, or else plain <think> tags."""
    added = tokenizer.added_tokens_decoder.values()
    tokens = {token.content for token in added}
    special = {token.content for token in added if token.special}
    if {"<|channel|>", "<|message|>"} <= tokens:
        return _Harmony()
    candidates = [*_KNOWN_TAGS, *_declared_tags(tokenizer)]
    in_template = [tags for tags in candidates if tags.closing in str(tokenizer.chat_template)]
    in_vocabulary = [tags for tags in candidates if tags.closing in tokens]
    return _Tagged([*in_template, *in_vocabulary, _THINK][0], tokens, special)


def _declared_tags(tokenizer: Any) -> Iterator[_Tags]:
    """Yield the markers of the thought in the tokenizer's response template, if it gives them as plain text."""
    template = getattr(tokenizer, "response_template", None)
    fields = template.get("fields", {}) if isinstance(template, dict) else {}
    for name in ("reasoning_content", "thinking"):
        opening = fields.get(name, {}).get("open")
        closing = fields.get(name, {}).get("close")
        if isinstance(opening, str) and isinstance(closing, str) and opening.strip() and closing.strip():
            yield _Tags(opening.strip(), closing.strip())


class _Tagged(ThoughtFormat):
    """A thought between two tags, as Qwen, GLM, DeepSeek and Gemma 4 write it.

    Tags that are tokens of their own count anywhere. Tags that are ordinary text count only around a thought that
    begins the completion, since an answer may mention them.
    """

    def __init__(self, tags: _Tags, tokens: Collection[str], special: Collection[str]) -> None:
        self._tags = tags
        self._own_tokens = tags.closing in tokens
        self.special = tags.opening in special or tags.closing in special

    def split(self, text: str, before: str, *, prefilled: bool = False) -> Split | None:
        opening, closing, label = self._tags
        opened = self._opened(before, prefilled)
        rest = text
        if opened:
            rest = opening + label + text.lstrip().removeprefix(opening)
        elif self._lacks_opening(text, before):
            rest = opening + label + text
        if not (opening in rest if self._own_tokens else rest.lstrip().startswith(opening)):
            return None

        thoughts = []
        answers = []
        position = 0
        while (start := rest.find(opening, position)) >= 0:
            answers.append(rest[position:start])
            end = rest.find(closing, start + len(opening))
            finished = end >= 0
            if not finished:
                end = len(rest)
            inside = rest[start + len(opening) : end]
            thoughts.append("" if label.startswith(inside) else inside.removeprefix(label).strip())
            position = end + len(closing) if finished else end
            if not self._own_tokens:
                break
        after = rest[position:]
        tagged = (opened + text).replace(opening + label, _THINK.opening).replace(closing, _THINK.closing)
        return Split(
            thought="\n\n".join(filter(None, thoughts)),
            answer="".join([*answers, after]),
            thought_end=len(text) - len(after),
            tagged=tagged,
        )

    def enclose(self, thought: str, before: str) -> str | None:
        opening, closing, label = self._tags
        if before.rstrip().endswith(closing):
            return None
        start = "" if self._opened(before, prefilled=False) else f"{opening}{label}\n"
        if not (start or before.endswith("\n")):  # this family puts no line breaks around its tags
            return f"{thought}{closing}"
        return f"{start}{thought}\n{closing}\n\n"

    def _opened(self, before: str, prefilled: bool) -> str:
        """Return what the prompt holds of an unfinished thought, from its opening tag on."""
        opening, closing, label = self._tags
        _, found, inside = before.rpartition(opening)
        still_open = closing not in inside if prefilled else inside.strip() == label
        return found + inside if found and still_open else ""

    def _lacks_opening(self, text: str, before: str) -> bool:
        """Return whether the model closed a thought that nothing opened, as some do that are used to the template's."""
        thought, closed, _ = text.partition(self._tags.closing)
        already_closed = before.rstrip().endswith(self._tags.closing)
        return self._own_tokens and bool(closed) and self._tags.opening not in thought and not already_closed


class _Harmony(ThoughtFormat):
    """GPT-OSS: a series of messages, each with a header that names its channel. The analysis channel is the thought."""

    special = True
    _ANALYSIS = "<|channel|>analysis"
    _BODY = "<|message|>"
    _BOUNDARY = re.compile(r"(<\|(?:start|end|call|return)\|>)")

    def split(self, text: str, before: str, *, prefilled: bool = False) -> Split | None:
        header = before.rpartition("<|start|>")[2]
        opened = header if self._ANALYSIS in header and not self._BOUNDARY.search(header) else ""
        begins_with_recipient = header == "assistant" and " to=".startswith(text[:4])
        if not (opened or begins_with_recipient or "<|channel|>" in text):
            return None

        thoughts = []
        answers = []
        thought_end = 0
        position = -len(opened)
        pieces = ["", *self._BOUNDARY.split(opened + text)]
        for boundary, message in zip(pieces[::2], pieces[1::2], strict=True):
            position += len(boundary) + len(message)
            header, has_body, body = message.partition(self._BODY)
            if not has_body:
                is_header = boundary == "<|start|>" or "<|channel|>" in message or " to=".startswith(message[:4])
                if not is_header:
                    answers.append(message)
            elif self._ANALYSIS in header and "to=functions." not in header:
                thoughts.append(body.strip())
                thought_end = position
            else:
                answers.append(body)
        thought = "\n\n".join(filter(None, thoughts))
        answer = "\n\n".join(filter(None, answers))
        tagged = f"{_THINK.opening}{thought}{_THINK.closing}{answer}" if thoughts else answer
        return Split(thought=thought, answer=answer, thought_end=thought_end, tagged=tagged)

    def enclose(self, thought: str, before: str) -> str | None:
        return f"{self._ANALYSIS}{self._BODY}{thought}<|end|><|start|>assistant"
