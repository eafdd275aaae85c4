"""The controller's client for an MCP server.

A child process (mcp_worker.py) holds the connection. To reconnect is to replace that process.
"""

from __future__ import annotations

import asyncio
import importlib.util
import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal

from headway.agents.parsing import Schema
from headway.config import agents
from headway.config.tables import Deadlines
from headway.content import Content
from headway.errors import InputError, did_you_mean
from headway.runtime.process.child import Child
from headway.runtime.process.faults import last_words
from headway.runtime.process.supervised import Launch
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, pause, wait
from headway.types import Failure

Verb = Literal["connect", "list", "call", "cancel", "leave"]
_CLOSE_SECONDS = 1.5
_NO_SSE = "That URL looks like MCP's old SSE transport. Serve streamable HTTP, whose URL usually ends in /mcp"


@dataclass(frozen=True, slots=True)
class McpRequest:
    """A request to the process that holds the connection. A "cancel" has the number of the request that it cancels."""

    number: int
    verb: Verb
    detail: Any = None
    session: int | None = None  # an episode's own, or None for the shared one


@dataclass(frozen=True, slots=True)
class McpResult:
    """The answer to the request with the same number: a value, or what went wrong."""

    number: int
    value: Any = None
    error: str | None = None


class McpClient:
    """Lists and calls the tools of one MCP server, each request within a deadline."""

    def __init__(self, settings: agents.Mcp, launch: Launch, deadlines: Deadlines, reporter: Reporter) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise InputError('MCP servers need the MCP SDK. Install it with `pip install "mcp>=2.4"`.')
        settings.headers()  # a variable that is not set is bad input, and no outage
        self._settings = settings
        self._seconds = deadlines.tool
        self._launch = replace(launch, module="headway.agents.mcp_worker")
        self.remote = Remote("MCP server", settings.title, self._probe, deadlines, reporter)
        self._child: Child | None = None
        self._awaited: dict[int, asyncio.Future[McpResult]] = {}
        self._numbers = itertools.count()
        self._heard = False  # whether the present child has sent anything yet
        self._tools: list[Schema] = []
        self._sessions: dict[int, Child] = {}  # by episode: the child that holds its session

    def tools(self) -> list[Schema]:
        """Return the tools that the model is offered. Raises InputError if the settings name one that is missing."""
        settings = self._settings
        names = [tool["function"]["name"] for tool in self._tools]
        retried = settings.retry if isinstance(settings.retry, list) else []
        for name in [*settings.only, *retried]:
            if name not in names:
                raise InputError(f'The {self.remote.name} has no tool "{name}".{did_you_mean(name, names)}')
        return [tool for tool in self._tools if tool["function"]["name"] in (settings.only or names)]

    def may_retry(self, name: str) -> bool:
        return self._settings.retry is True or name in (self._settings.retry or [])

    async def call(
        self, name: str, arguments: dict[str, Any], seconds: float, *, episode: int, sees_pictures: bool = False
    ) -> Content | Failure:
        """Return the tool's result. The caller waits for the server to be ready, and to recover after a Failure."""
        try:
            session = await self._session_of(episode, seconds)
            detail = name, arguments, sees_pictures
            result: Content | Failure = await self._ask("call", detail, f"the tool {name}", seconds, session)
            return result
        except DownError as error:
            return Failure(kind="lost", what=str(error), evidence=error.evidence, remote=True)

    def leave(self, episode: int) -> None:
        """End an episode's own session, if it has one."""
        if (child := self._sessions.pop(episode, None)) and child is self._child:
            child.send(McpRequest(next(self._numbers), "leave", session=episode))

    async def close(self) -> None:
        self.remote.close()
        await self._disconnect(_CLOSE_SECONDS)

    async def _session_of(self, episode: int, seconds: float) -> int | None:
        """Open an episode's own session at its first call. One that is lost is not opened again, since it had state."""
        if self._settings.session == "shared" or self._child is None:
            return None
        if episode not in self._sessions:
            self._sessions[episode] = self._child
            try:
                await self._ask("connect", self._settings, "a session", seconds, episode)
            except DownError:
                self.leave(episode)
                raise
        if self._sessions[episode] is not self._child:
            raise DownError("has lost this episode's session")
        return episode

    async def _probe(self) -> None:
        """List the tools: on the connection that we have, or else on a new one."""
        for fresh in [False, True] if self._child else [True]:
            try:
                if fresh:
                    await self._connect()
                self._tools = await self._ask("list", None, "its tools", self._seconds)
                return
            except DownError:
                await self._disconnect(0.0)
                if fresh:
                    raise

    async def _connect(self) -> None:
        self._heard = False
        self._child = Child(self._launch, self._hear)
        while not (self._heard or self._child.ended.done()):  # the SDK's import is ours, and the child is watched
            await pause(0.05)
        try:
            await self._ask("connect", self._settings, "a connection", self._seconds)
        except DownError as error:
            if not self._settings.title.rstrip("/").endswith("/sse"):
                raise
            raise DownError(f"{error}. {_NO_SSE}", evidence=error.evidence) from None

    async def _disconnect(self, grace: float) -> None:
        child = self._child
        self._child = None
        if child:
            await child.close(grace)

    async def _ask(self, verb: Verb, detail: object, what: str, seconds: float, session: int | None = None) -> Any:
        """Send a request to the child, and return its answer. Raises DownError."""
        child = self._child
        if child is None:
            raise DownError("is not connected")
        number = next(self._numbers)
        answer = asyncio.get_running_loop().create_future()
        self._awaited[number] = answer
        child.send(McpRequest(number, verb, detail, session))
        try:
            either = asyncio.wait([answer, child.ended], return_when=asyncio.FIRST_COMPLETED)
            await wait(either, what=what, whom=f"the {self.remote.name}", seconds=seconds)
        except OverdueError:
            raise DownError(f"gave no answer in {seconds:.1f} s when asked for {what}", child.output) from None
        finally:
            if not self._awaited.pop(number).done():
                child.send(McpRequest(number, "cancel"))
        if not answer.done():
            fault = child.ended.result()
            cause = f", whose process {fault.happened}" if fault else ""
            raise DownError(f"lost its connection{cause}", child.output)
        if error := answer.result().error:
            last = last_words(child.output) if verb == "connect" else ""
            raise DownError(f"failed when asked for {what} ({error}.{last})", child.output)
        return answer.result().value

    def _hear(self, message: object) -> None:
        self._heard = True
        if not isinstance(message, McpResult):
            return
        answer = self._awaited.get(message.number)
        if answer and not answer.done():
            answer.set_result(message)
