"""What an agent asks of the policy, in whichever API, and the messages that the model is shown for it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from aiohttp import web

from headway import content
from headway.agents.messages import with_objects
from headway.agents.parsing import Schema
from headway.agents.transcript import CompletedTurn
from headway.picture import Picture
from headway.types import Message

MODEL = "policy"


class RefusedError(Exception):
    """A request that cannot be served. Each API has its own way to say so."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class ImageUrl(NamedTuple):
    """A picture among a message's parts, which has not been read yet."""

    url: str


class ToolCall(NamedTuple):
    """A call that the model made earlier."""

    id: str
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class Said:
    """One message of a request."""

    role: str
    parts: list[str | ImageUrl] = field(default_factory=list)
    thought: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None  # the call whose result this is


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A request for the model's next turn."""

    said: list[Said]
    tools: list[Schema]
    must_call: bool | str = False  # True for any tool, or one's name
    schema: Mapping[str, Any] | None = None  # of the JSON that the answer is to be. Empty for any object
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    choices: int = 1

    @property
    def picture_urls(self) -> list[str]:
        return [part.url for one in self.said for part in one.parts if isinstance(part, ImageUrl)]

    def messages(self, pictures: Mapping[str, Picture]) -> list[Message]:
        """Return the messages as chat templates take them, with the request's demands in the system prompt."""
        names = {call.id: call.name for one in self.said for call in one.calls}
        messages = [_message(one, pictures, names) for one in self.said]
        demands = "\n".join(self._demands())
        if not demands:
            return messages
        first = messages[0]
        if first["role"] != "system":
            return [{"role": "system", "content": demands}, *messages]
        return [first | {"content": content.joined(first["content"], "\n\n", demands)}, *messages[1:]]

    def _demands(self) -> Iterable[str]:
        """These are told, not enforced. A token that was forced would not be the policy's own choice."""
        if self.must_call is True:
            yield "You must reply with a call of one of the tools."
        elif self.must_call:
            yield f"You must reply with a call of the tool {self.must_call}."
        if self.schema:
            schema = json.dumps(self.schema, ensure_ascii=False)
            yield f"Your final answer must be only JSON, which follows this schema:\n{schema}"
        elif self.schema is not None:
            yield "Your final answer must be only a JSON object."


class Exchange(Protocol):
    """One request in one API, which knows how to answer it."""

    @property
    def request(self) -> Request:
        """Raises RefusedError."""

    def response(self, turns: list[CompletedTurn]) -> web.Response:
        """A stream is sent once the turn is whole, since only then is it known what is a tool call."""


def tool(name: str, description: str | None, parameters: Mapping[str, Any] | None) -> Schema:
    function = {"name": name, "description": description, "parameters": dict(parameters or {})}
    return {"type": "function", "function": function}


def calls_in(turn: CompletedTurn) -> list[ToolCall]:
    calls = turn.message.get("tool_calls", [])
    return [ToolCall(x["id"], x["function"]["name"], json.dumps(x["function"]["arguments"])) for x in calls]


def named_events(events: Iterable[Mapping[str, Any]]) -> web.Response:
    """Return server-sent events, each named by its type."""
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


def _message(one: Said, pictures: Mapping[str, Picture], names: Mapping[str, str]) -> Message:
    said = content.of(pictures[part.url] if isinstance(part, ImageUrl) else part for part in one.parts or [""])
    message: Message = {"role": "system" if one.role == "developer" else one.role, "content": said}
    if one.thought and one.role == "assistant":
        message["reasoning_content"] = one.thought
    if one.calls:
        message["tool_calls"] = [
            {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in one.calls
        ]
    if one.role == "tool":
        message |= {"name": names.get(one.call_id or "", ""), "tool_call_id": one.call_id}
    return with_objects(message)
