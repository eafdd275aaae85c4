"""The process that holds the connections to one MCP server. The controller times every request."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from headway.agents.mcp_client import McpRequest, McpResult
from headway.agents.parsing import Schema
from headway.agents.worker_calls import observed, observed_error
from headway.config import agents
from headway.content import Content
from headway.data.pictures import PictureError, Urls
from headway.runtime import waiting
from headway.runtime.http import is_local
from headway.runtime.process import tree
from headway.runtime.process.parent_connection import ParentConnection
from headway.types import Failure
from headway.utils.text import summarize

_OF_THE_TOOL = (-32601, -32602, -32603)  # JSON-RPC's "no such method", "invalid parameters" and "internal error"
_OF_THE_SDK = ("Server returned an error response", "Not Found")  # what it makes of an HTTP error, under those codes
_MOST_PAGES = 1000


def main(connection: socket.socket) -> None:
    waiting.run(Connection().serve(connection))


class Connection:
    """Carries out the controller's requests on one MCP server, each in a task of its own that can be cancelled."""

    async def serve(self, connection: socket.socket) -> None:
        self._clients: dict[int | None, mcp.Client] = {}  # by episode, and the shared one under None
        self._leaving: dict[int | None, asyncio.Future[None]] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._parent = ParentConnection(connection, "holding an MCP connection", self._hear)
        while not self._parent.stopped.done() or self._tasks:
            await waiting.pause()

    def _hear(self, message: object) -> None:
        assert isinstance(message, McpRequest)
        if message.verb == "cancel":
            if task := self._tasks.get(message.number):
                task.cancel()
            return
        if message.verb == "leave":
            if leaving := self._leaving.pop(message.session, None):
                leaving.set_result(None)
            return
        if message.verb == "connect":
            self._leaving[message.session] = asyncio.get_running_loop().create_future()
        task = asyncio.ensure_future(self._answer(message))
        self._tasks[message.number] = task
        task.add_done_callback(lambda _: self._tasks.pop(message.number))

    async def _answer(self, asked: McpRequest) -> None:
        try:
            if asked.verb == "connect":
                await self._hold(asked)
            elif asked.verb == "list":
                tools = await self._list()
                self._parent.send(McpResult(asked.number, tools))
            else:
                result = await self._call(self._clients[asked.session], *asked.detail)
                self._parent.send(McpResult(asked.number, result))
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            self._parent.send(McpResult(asked.number, error=summarize(cause)))

    async def _hold(self, asked: McpRequest) -> None:
        """Keep a session open until it is left. The SDK wants it closed by the task that opened it."""
        leaving = self._leaving.get(asked.session)
        async with _connected(asked.detail) as self._clients[asked.session]:
            self._parent.send(McpResult(asked.number))
            while leaving and not (leaving.done() or self._parent.stopped.done()):
                await waiting.pause(unless=leaving)
        del self._clients[asked.session]

    async def _list(self) -> list[Schema]:
        tools = []
        cursor = None
        for _ in range(_MOST_PAGES):
            page = await self._clients[None].list_tools(cursor=cursor)
            tools += [
                {"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in page.tools
            ]
            cursor = page.next_cursor
            if not cursor:
                return [{"type": "function", "function": tool} for tool in tools]
        raise ValueError(f"its list of tools has over {_MOST_PAGES} pages")

    async def _call(
        self, client: mcp.Client, name: str, arguments: dict[str, Any], sees_pictures: bool
    ) -> Content | Failure:
        try:
            result = await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            if error.code not in _OF_THE_TOOL or error.message in _OF_THE_SDK:
                raise
            return observed_error(error.message)
        if sees_pictures and not result.is_error and any(map(_picture_in, result.content)):
            return _with_pictures(result.content)
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content)
        return observed_error(text) if result.is_error else text


def _text_of(block: Any) -> str:
    if block.type == "resource":
        return str(getattr(block.resource, "text", f"[resource {block.resource.uri}]"))
    if block.type == "resource_link":
        return f"[resource {block.uri}]"
    return str(getattr(block, "text", f"[{block.type}]"))


def _picture_in(block: Any) -> str | None:
    """Return the picture that a block holds, in base 64."""
    if block.type == "resource" and (block.resource.mime_type or "").startswith("image/"):
        return getattr(block.resource, "blob", None)
    return block.data if block.type == "image" else None


def _with_pictures(blocks: list[Any]) -> Content | Failure:
    parts: list[object] = []
    for block in blocks:
        if data := _picture_in(block):
            parts.append({"type": "image", "url": f"data:image/unknown;base64,{data}"})
        else:
            separator = "\n" if parts and isinstance(parts[-1], str) else ""
            parts.append(separator + _text_of(block))
    try:
        return observed(parts, Urls())
    except PictureError as error:
        return Failure(kind="malformed", what=f"failed. {error}", advice="Have the server send a whole picture.")


@contextlib.asynccontextmanager
async def _connected(server: agents.Mcp) -> AsyncIterator[mcp.Client]:
    """Connect to the server at its URL, or start its command and talk to it over stdio."""
    async with contextlib.AsyncExitStack() as stack:
        if server.url:
            direct = httpx2.AsyncHTTPTransport() if is_local(server.url) else None  # with its own, it uses no proxy
            client = httpx2.AsyncClient(headers=server.headers(), timeout=None, transport=direct)
            http = await stack.enter_async_context(client)
            target: Any = streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
        else:
            # The lineage lets the run find and end it, and `python` means the one that runs headway.
            environment = {name: os.environ[name] for name in (*server.pass_env, tree.LINEAGE) if name in os.environ}
            environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
            program, *words = server.command
            target = mcp.StdioServerParameters(command=program, args=words, env=environment, cwd=server.cwd)
        yield await stack.enter_async_context(mcp.Client(target, cache=None))
