"""Make and convert the messages that hold tool calls."""

from __future__ import annotations

import contextlib
import copy
import json

from headway.agents.parsing import Call
from headway.types import Message


def assistant(content: str, calls: list[Call], turn: int) -> Message:
    """Return an assistant message with these tool calls. Their ids are nine letters and digits, as Mistral demands."""
    message: Message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [
            {"id": f"c{turn:04}{number:04}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
    return message


def calls_of(message: Message) -> list[Call]:
    """Return the name and arguments of each tool call in a message."""
    functions = (call.get("function", call) for call in message.get("tool_calls") or [])
    return [(function["name"], function["arguments"]) for function in functions]


def with_objects(message: Message) -> Message:
    """Return a copy of the message with its tool calls' arguments parsed.

    The OpenAI API gives them as JSON text, and chat templates want an object.
    """
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or []:
        with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def with_json_text(message: Message) -> Message:
    """Return a copy of the message with its tool calls' arguments as JSON text, as DeepSeek's templates want them."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or []:
        function = call["function"]
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message
