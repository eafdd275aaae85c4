"""OpenAI's Chat Completions API."""

from __future__ import annotations

import json
import secrets
import time
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from headway.agents.endpoint.request import MODEL, ImageUrl, Request, Said, ToolCall, calls_in, tool
from headway.agents.transcript import CompletedTurn
from headway.types import thought_apart


class _Function(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    id: str
    function: _Function


class _Text(BaseModel):
    text: str


class _Url(BaseModel):
    url: str


class _Image(BaseModel):
    image_url: _Url | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Image] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def said(self) -> Said:
        given = self.content if isinstance(self.content, list) else [_Text(text=self.content or "")]
        parts = [part.text if isinstance(part, _Text) else ImageUrl(part.url) for part in given]
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or []]
        return Said(self.role, parts, self.reasoning_content or "", calls, self.tool_call_id)


class _Described(BaseModel):
    name: str
    description: str | None = ""
    parameters: dict[str, Any] = {}


class _Tool(BaseModel):
    function: _Described


class _Choice(BaseModel):
    function: _Described | None = None


class _Schema(BaseModel):
    body: dict[str, Any] = Field(default={}, alias="schema")


class _Format(BaseModel):
    type: str = "text"
    json_schema: _Schema = _Schema()


class ChatCompletion(BaseModel):
    """The Exchange of /v1/chat/completions."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: str | _Choice | None = None
    response_format: _Format | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None
    n: int | None = Field(default=1, ge=1, le=64)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None

    @property
    def request(self) -> Request:
        choice, shape = self.tool_choice, self.response_format
        functions = [] if choice == "none" else [each.function for each in self.tools or []]
        return Request(
            said=[message.said() for message in self.messages],
            tools=[tool(each.name, each.description, each.parameters) for each in functions],
            must_call=choice.function.name if isinstance(choice, _Choice) and choice.function else choice == "required",
            schema=shape.json_schema.body if shape and shape.type != "text" else None,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            choices=self.n or 1,
        )

    def response(self, turns: list[CompletedTurn]) -> web.Response:
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": MODEL}
        prompt_tokens = len(turns[0].context)
        completion_tokens = sum(len(turn.completion.ids) for turn in turns)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
        choices = [self._choice(index, turn) for index, turn in enumerate(turns)]
        if not self.stream:
            return web.json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage})

        chunks: list[dict[str, Any]] = []
        for choice in choices:
            index = choice["index"]
            chunks.append({"choices": [{"index": index, "delta": choice["message"], "finish_reason": None}]})
            chunks.append({"choices": [{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]})
        if self.stream_options and self.stream_options.get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
        events.append("[DONE]")
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    def _choice(self, index: int, turn: CompletedTurn) -> dict[str, Any]:
        calls = []
        for number, call in enumerate(calls_in(turn)):
            sent = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            calls.append({**sent, "index": number} if self.stream else sent)
        message = thought_apart(turn.message)
        if calls:
            message = message | {"tool_calls": calls, "content": message["content"] or None}
            reason = "tool_calls"
        else:
            reason = "length" if turn.completion.finish == "length" else "stop"
        return {"index": index, "message": message, "finish_reason": reason}
