"""Find the text that a model must write, after a chat template's prompt, in order to say a given message.

Most templates simply add it to the prompt. Some drop the thought, open one only in the prompt, move the system message
to the last turn, or leave the end token to the next turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from headway import content
from headway.data.renderer import Renderer, TemplateError
from headway.types import Message, common_length

Render = Callable[[list[Message], bool], str]
"""Return some messages as text, with or without the generation prompt. Raises TemplateError."""

_THOUGHT_KEYS = ("reasoning_content", "thinking")
_MARK = "A trial text."
_LONGEST_OPENING = 64  # characters that only a generation prompt has, such as an empty thought
_ANCHOR = 16  # characters by which a place in one rendering is found in another


class Reply(NamedTuple):
    """One turn of the assistant, as text."""

    prompt: str  # what the model reads first
    written: str  # what it then writes, with its end token


def reply_of(renderer: Renderer, render: Render, history: list[Message], message: Message) -> Reply:
    """Raises TemplateError."""
    prompt = render(history, True)
    thought, answer = _thought_and_answer(renderer, message)
    if any(message.get(key) for key in _THOUGHT_KEYS):
        message = message | dict.fromkeys(_THOUGHT_KEYS, thought)
    whole = render([*history, message], False)
    written = whole[_start_of_reply(render, history, prompt, whole) :]
    if not message.get("tool_calls") and answer.strip() not in written:
        raise TemplateError("The chat template leaves out or changes what the assistant says")
    written = _with_thought(renderer, prompt, written, thought, intact=whole.startswith(prompt))
    return Reply(prompt, _with_end(renderer, render, [*history, message], written))


def _thought_and_answer(renderer: Renderer, message: Message) -> tuple[str, str]:
    text = content.text_of(message.get("content"))
    if given := next((message[key] for key in _THOUGHT_KEYS if message.get(key)), None):
        return str(given).strip(), text
    split = renderer.thought_format.split(text, "")
    return (split.thought, split.answer) if split else ("", text)


def _start_of_reply(render: Render, history: list[Message], prompt: str, whole: str) -> int:
    common = common_length(prompt, whole)
    if common == len(prompt):
        return common
    if len(prompt) - common <= _LONGEST_OPENING:
        tag = prompt.rfind("<", 0, common)  # two markers may begin alike
        return tag if tag >= 0 and ">" not in prompt[tag:common] and common - tag < _ANCHOR else common
    marked = render([*history, {"role": "assistant", "content": _MARK}], False)
    header = marked.rpartition(_MARK)[0]
    before, found, _ = header.rpartition(prompt[-_ANCHOR:])
    return min(len(before + found) if found else len(header), common_length(marked, whole))


def _with_thought(renderer: Renderer, prompt: str, written: str, thought: str, *, intact: bool) -> str:
    """Put back a thought that the template dropped, and close one that only its prompt opens."""
    before = prompt[-_LONGEST_OPENING:]
    thoughts = renderer.thought_format
    enclosed = thoughts.enclose(thought, before)
    split = thoughts.split(written, before)
    if not thought:
        return f"{enclosed}{written}" if enclosed and split and not split.answer else written
    if enclosed is None and not (intact and thought in written):
        raise TemplateError("It has a thought, and the chat template turns thinking off. See chat_template_args")
    if thought in written:
        return written
    answer = written[split.thought_end :].lstrip("\n") if split and split.answer else written  # after an empty one
    return f"{enclosed}{answer}"


def _with_end(renderer: Renderer, render: Render, messages: list[Message], written: str) -> str:
    """Add an end token if the template wrote none: the one that begins the next turn, or else the tokenizer's."""
    ends = renderer.end_texts()
    if any(end in written for end in ends):
        return written
    role = "tool" if messages[-1].get("tool_calls") else "user"
    with contextlib.suppress(TemplateError):
        longer = render([*messages, {"role": role, "content": _MARK}], True).rpartition(_MARK)[0]
        following = longer.rpartition(written[-_ANCHOR:])[2]
        for end in ends:
            if following.lstrip().startswith(end):
                return written + following.partition(end)[0] + end
    return written + (renderer.tokenizer.eos_token or "")
