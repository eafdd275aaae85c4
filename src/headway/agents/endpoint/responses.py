"""OpenAI's Responses API, which the OpenAI Agents SDK and PydanticAI use by default."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from headway.agents.endpoint.request import (
    MODEL,
    ImageUrl,
    RefusedError,
    Request,
    Said,
    ToolCall,
    calls_in,
    named_events,
    tool,
)
from headway.agents.transcript import CompletedTurn
from headway.types import answer_of

Json = dict[str, Any]


class _Part(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "input_image"]
    text: str = ""
    image_url: str | None = None

    @property
    def piece(self) -> str | ImageUrl:
        return ImageUrl(self.image_url or "") if self.type == "input_image" else self.text


class _Item(BaseModel):
    type: Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: str | list[_Part] = ""


class _Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = ""
    parameters: Json | None = None


class _Format(BaseModel):
    type: str = "text"
    body: Json = Field(default={}, alias="schema")


class _TextOptions(BaseModel):
    format: _Format | None = None


class _Body(BaseModel):
    input: str | list[_Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Tool | None = None
    text: _TextOptions | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    stream: bool | None = False


@dataclass(slots=True)
class Stored:
    """What an episode's later requests may refer to by its id."""

    histories: dict[str, list[_Item]] = field(default_factory=dict)  # each response's input and output
    items: dict[str, _Item] = field(default_factory=dict)


class Response:
    """The Exchange of /v1/responses."""

    def __init__(self, body: bytes, stored: Stored) -> None:
        """Raises ValidationError or RefusedError."""
        self._body = _Body.model_validate_json(body)
        self._stored = stored
        self._history = [*self._earlier(), *self._given()]

    @property
    def request(self) -> Request:
        body = self._body
        if hosted := next((each.type for each in body.tools or [] if each.type != "function"), None):
            raise RefusedError(f"The tool {hosted} runs on OpenAI's servers. Give the agent function tools only.")
        said = [Said("system", [body.instructions])] if body.instructions else []
        said += _as_messages(self._history)
        if not said:
            raise RefusedError("The request has no input.")
        choice = body.tool_choice
        tools = [] if choice == "none" else body.tools or []
        shape = body.text.format if body.text else None
        return Request(
            said=said,
            tools=[tool(each.name, each.description, each.parameters) for each in tools],
            must_call=choice.name if isinstance(choice, _Tool) else choice == "required",
            schema=shape.body if shape and shape.type != "text" else None,
            max_tokens=body.max_output_tokens,
        )

    def response(self, turns: list[CompletedTurn]) -> web.Response:
        (turn,) = turns
        output = list(_output(turn))
        cut_off = turn.completion.finish == "length" and not calls_in(turn)
        read, written = len(turn.context), len(turn.completion.ids)
        whole: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "error": None,
            "previous_response_id": self._body.previous_response_id,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }
        items = {item["id"]: _Item.model_validate(item) for item in output}
        self._stored.items |= items
        self._stored.histories[whole["id"]] = [*self._history, *items.values()]
        if not self._body.stream:
            return web.json_response(whole)
        return named_events(event | {"sequence_number": number} for number, event in enumerate(_events(whole)))

    def _earlier(self) -> list[_Item]:
        previous = self._body.previous_response_id
        if self._body.conversation:
            raise RefusedError("headway stores no conversations. Send the earlier items, or previous_response_id.")
        if previous and previous not in self._stored.histories:
            raise RefusedError("previous_response_id is no response of this episode.", "previous_response_not_found")
        return self._stored.histories[previous] if previous else []

    def _given(self) -> Iterator[_Item]:
        given = self._body.input
        for item in [_Item(content=given)] if isinstance(given, str) else given:
            if item.type != "item_reference":
                yield item
            elif item.id in self._stored.items:
                yield self._stored.items[item.id]
            else:
                raise RefusedError("An item_reference names no item of this episode.")


def _as_messages(items: list[_Item]) -> list[Said]:
    """One turn of the model is up to three kinds of item, in this order: its thought, its text and its calls."""
    said: list[Said] = []
    for item in items:
        if item.type == "function_call_output":
            said.append(Said("tool", _pieces(item.output), call_id=item.call_id))
            continue
        if item.type == "message" and item.role != "assistant":
            said.append(Said(item.role, _pieces(item.content)))
            continue
        if not (said and _continues(said[-1], item)):
            said.append(Said("assistant"))
        if item.type == "reasoning":
            said[-1].thought = "".join(map(str, _pieces(item.content or item.summary)))
        elif item.type == "message":
            said[-1].parts = _pieces(item.content)
        else:
            said[-1].calls.append(ToolCall(item.call_id, item.name or "", item.arguments))
    return said


def _continues(last: Said, item: _Item) -> bool:
    if last.role != "assistant" or item.type == "reasoning":
        return False
    return item.type == "function_call" or not last.parts


def _pieces(given: str | list[_Part] | None) -> list[str | ImageUrl]:
    return [part.piece for part in given] if isinstance(given, list) else [given or ""]


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def _output(turn: CompletedTurn) -> Iterator[Json]:
    calls, answer = calls_in(turn), answer_of(turn.message)
    if thought := turn.message.get("reasoning_content"):
        part: Json = {"type": "reasoning_text", "text": thought}
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": [part]}
    if answer or not calls:
        part = {"type": "output_text", "text": answer, "annotations": []}
        yield {"type": "message", "id": _new_id("msg"), "role": "assistant", "status": "completed", "content": [part]}
    for call in calls:
        made = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", "id": _new_id("fc"), "status": "completed"} | made


def _events(whole: Json) -> Iterator[Json]:
    begun: Json = whole | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(whole["output"]):
        is_call = item["type"] == "function_call"
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        for event in _call_events(item) if is_call else _text_events(item["content"][0]):
            yield event | {"item_id": item["id"], "output_index": index}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{whole['status']}", "response": whole}


def _call_events(item: Json) -> Iterator[Json]:
    yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
    yield {"type": "response.function_call_arguments.done", "name": item["name"], "arguments": item["arguments"]}


def _text_events(part: Json) -> Iterator[Json]:
    yield {"type": "response.content_part.added", "content_index": 0, "part": part | {"text": ""}}
    yield {"type": f"response.{part['type']}.delta", "content_index": 0, "delta": part["text"], "logprobs": []}
    yield {"type": f"response.{part['type']}.done", "content_index": 0, "text": part["text"], "logprobs": []}
    yield {"type": "response.content_part.done", "content_index": 0, "part": part}
