"""The OpenAI-compatible endpoint through which a user's agent reaches the policy. A key belongs to one episode."""

from __future__ import annotations

import contextlib
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from headway.agents.messages import with_objects
from headway.agents.transcript import CompletedTurn, LimitError
from headway.data.renderer import TemplateError
from headway.errors import InputError
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import together, wait
from headway.types import Message, thought_apart

MODEL = "policy"
Speak = Callable[..., Awaitable[CompletedTurn]]  # as Transcript.speak
_LARGEST_REQUEST = 16 << 20
_SECONDS = 5.0


class _Function(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    id: str
    function: _Function


class _Text(BaseModel):
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Described(BaseModel):
    name: str
    description: str | None = ""
    parameters: dict[str, Any] = {}


class _Tool(BaseModel):
    function: _Described


class _Request(BaseModel):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    response_format: Any = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None
    n: int | None = Field(default=1, ge=1, le=64)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None


class Endpoint:
    """An HTTP server for chat completions, which passes each request to the episode whose API key it carries."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._episodes: dict[str, Speak] = {}  # by API key
        application = web.Application(client_max_size=_LARGEST_REQUEST)
        application.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        self.url = ""

    async def start(self, host: str) -> None:
        """Listen on a free port of this host, and set `url`. Raises InputError."""
        await wait(self._runner.setup(), what="its start", whom="the agents' endpoint", seconds=_SECONDS)
        try:
            await wait(web.TCPSite(self._runner, host, 0).start(), what="a port", whom=host, seconds=_SECONDS)
        except OSError as error:
            raise InputError(
                f"episodes.host: cannot listen on {host} ({error}). Give an address of this machine."
            ) from None
        host, port = self._runner.addresses[0][:2]
        if ":" in host:  # IPv6
            host = f"[{host}]"
        self.url = f"http://{host}:{port}/v1"

    async def close(self) -> None:
        await wait(self._runner.cleanup(), what="its shutdown", whom="the agents' endpoint", seconds=_SECONDS)

    @contextlib.contextmanager
    def admitting(self, speak: Speak) -> Iterator[dict[str, str]]:
        """Yield what an agent needs to connect. The key is shaped so that logs and incidents hide it."""
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = speak
        try:
            yield {"base_url": self.url, "api_key": key, "model": MODEL}
        finally:
            del self._episodes[key]

    def _episode_of(self, request: web.Request) -> Speak:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if speak := self._episodes.get(key):
            return speak
        raise _refusal(web.HTTPUnauthorized, "invalid_api_key", "Give the api_key of an episode that is under way.")

    async def _models(self, request: web.Request) -> web.Response:
        self._episode_of(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "headway"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        speak = self._episode_of(request)
        try:
            body = await wait(request.read(), what="the rest of a request", whom="an agent", seconds=12 * _SECONDS)
            asked = _Request.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            raise _refusal(web.HTTPBadRequest, "invalid_request", f"{problem['loc']}: {problem['msg']}") from None
        if asked.response_format or asked.tool_choice not in (None, "auto", "none"):
            self._reporter.warn_once(
                "forced", "The agent asks for a response_format or a forced tool_choice. Both are ignored."
            )
        offered = [{"type": "function", "function": tool.function.model_dump()} for tool in asked.tools or []]
        tools = [] if asked.tool_choice == "none" else offered
        given_stops = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
        stop = [text for text in given_stops if text]
        messages = _messages(asked.messages)

        async def turn() -> CompletedTurn:
            return await speak(messages, tools, most=asked.max_completion_tokens or asked.max_tokens, stop=stop)

        try:
            turns = await together(turn() for _ in range(asked.n or 1))
        except (LimitError, TemplateError) as error:
            code = "context_length_exceeded" if isinstance(error, LimitError) else "invalid_request"
            raise _refusal(web.HTTPBadRequest, code, str(error)) from None
        return _response(turns, asked)


def _refusal(kind: Callable[..., web.HTTPException], code: str, message: str) -> web.HTTPException:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return kind(text=json.dumps({"error": error}), content_type="application/json")


def _messages(given: list[_Message]) -> list[Message]:
    """Return the messages as chat templates take them."""
    messages = []
    names = {call.id: call.function.name for message in given for call in message.tool_calls or []}
    for one in given:
        content = "".join(part.text for part in one.content) if isinstance(one.content, list) else one.content
        message: Message = {"role": "system" if one.role == "developer" else one.role, "content": content or ""}
        if one.reasoning_content and one.role == "assistant":
            message["reasoning_content"] = one.reasoning_content
        if one.tool_calls:
            message["tool_calls"] = [{"type": "function"} | call.model_dump() for call in one.tool_calls]
        if one.role == "tool":
            message |= {"name": names.get(one.tool_call_id or "", ""), "tool_call_id": one.tool_call_id}
        messages.append(with_objects(message))
    return messages


def _response(turns: list[CompletedTurn], asked: _Request) -> web.Response:
    """Return the turns as a chat completion, or as a stream if the agent asked for one.

    A stream is sent once the turn is whole, since only then is it known what is a tool call.
    """
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": MODEL}
    prompt_tokens = len(turns[0].context)
    completion_tokens = sum(len(turn.completion.ids) for turn in turns)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    choices = [_choice(index, turn, stream=bool(asked.stream)) for index, turn in enumerate(turns)]
    if not asked.stream:
        return web.json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage})

    chunks: list[dict[str, Any]] = []
    for choice in choices:
        index = choice["index"]
        chunks.append({"choices": [{"index": index, "delta": choice["message"], "finish_reason": None}]})
        chunks.append({"choices": [{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if asked.stream_options and asked.stream_options.get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    events.append("[DONE]")
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _choice(index: int, turn: CompletedTurn, *, stream: bool) -> dict[str, Any]:
    """Return one turn as an entry of `choices`, in which a tool call's arguments are JSON text."""
    calls = []
    for number, call in enumerate(turn.message.get("tool_calls", [])):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        sent = call | {"function": function}
        if stream:
            sent["index"] = number
        calls.append(sent)
    message = thought_apart(turn.message)
    if calls:
        message = message | {"tool_calls": calls, "content": message["content"] or None}
        reason = "tool_calls"
    else:
        reason = "length" if turn.completion.finish == "length" else "stop"
    return {"index": index, "message": message, "finish_reason": reason}
