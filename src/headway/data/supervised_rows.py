"""Find the completion in a row for supervised training: in a column of its own, or in a whole conversation."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from headway.data import messages, row_shapes
from headway.data.pictures import is_picture_part
from headway.data.row_store import Row
from headway.errors import did_you_mean
from headway.types import Message
from headway.utils.text import shorten

_CALLING = ("function_call", "tool_call")
_ANSWERING = ("observation", "tool_response", "function")


@dataclass(frozen=True, slots=True)
class Completions:
    """Where rows have their completion. Held-out rows need none, since rewards can score them."""

    column: str
    required: bool

    def split(self, row: Row, prompt_column: str) -> Row:
        """Give an Alpaca row a prompt and a completion, or cut a conversation into those at its first reply."""
        is_alpaca = (
            "instruction" in row and "output" in row and (prompt_column == "instruction" or prompt_column not in row)
        )
        if (
            is_alpaca
            and (self.column == "output" or self.column not in row)
            and (prompt := row_shapes.alpaca_prompt(row))
        ):
            return row | {prompt_column: prompt, self.column: row["output"]}
        if row.get(self.column) is not None and row.get(prompt_column):
            return row
        for name in (*row_shapes.DIALOGUES, prompt_column):
            dialogue = _with_standard_calls(row_shapes.as_dialogue(row.get(name)))
            roles = [message["role"] for message in dialogue]
            asked = roles.index("user") if "user" in roles else len(roles)
            if "assistant" not in roles[asked:]:
                continue
            first_reply = roles.index("assistant", asked)
            prompt = row_shapes.with_system(dialogue[:first_reply], row)
            others = {key: value for key, value in row.items() if key != name}
            return others | {prompt_column: prompt, self.column: dialogue[first_reply:]}
        return row

    def problem(self, row: Row, prompt_column: str) -> str | None:
        """Return what is wrong with a split row's completion, as the end of a sentence about the row, or None."""
        completion = row.get(self.column)
        if completion is None and not self.required:
            return None
        if self.column not in row:
            return (
                f'has no reply to learn: no column "{self.column}", and no "messages" in which the assistant answers '
                f"the user. Its columns are: {shorten(', '.join(row), 300)}.{did_you_mean(self.column, row)} "
                "Name the one to use with completion_column."
            )
        roles = [
            message["role"] for part in (row.get(prompt_column), completion) for message in row_shapes.as_dialogue(part)
        ]
        if role := next((role for role in roles if role in _CALLING), None):
            return f'has a "{role}" message that is no tool call. Give it JSON with "name" and "arguments".'
        if why := _why_unsound(completion):
            return f'has a completion that {why}. Give text, or a list of {{role, content}}, in "{self.column}".'
        return None


def _with_standard_calls(dialogue: list[Message]) -> list[Message]:
    """Rewrite the tool calls and results of ShareGPT and ms-swift, which have roles of their own, as OpenAI's."""
    standard: list[Message] = []
    for message in dialogue:
        calls = _calls_in(message) if message["role"] in _CALLING else []
        if not calls:
            standard.append(message | {"role": "tool"} if message["role"] in _ANSWERING else message)
            continue
        reply = (
            standard.pop() if standard and standard[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
        )
        standard.append(reply | {"tool_calls": [*(reply.get("tool_calls") or []), *calls]})
    return standard


def _calls_in(message: Message) -> list[dict[str, Any]]:
    """Read one call, or a list of them, from a message's JSON. Anything else gives none."""
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        given = json.loads(message["content"])
        calls = given if isinstance(given, list) else [given]
        return [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}} for call in calls
        ]
    return []


def _why_unsound(completion: Any) -> str | None:
    if type(completion) in (int, float):
        return None
    if why := messages.problem(completion):
        return why
    if isinstance(completion, str):
        return None
    if not any(message["role"] == "assistant" for message in completion):
        return "has no message from the assistant"
    parts = [part for message in completion if isinstance(message.get("content"), list) for part in message["content"]]
    return "has a picture, which only the prompt may have" if any(map(is_picture_part, parts)) else None
