"""Games on an OpenEnv server, where one WebSocket is one episode."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from yarl import URL

from headway.agents.gyms import openenv_wire
from headway.agents.gyms.game_calls import Step
from headway.agents.gyms.loop import Game
from headway.agents.gyms.openenv_wire import Actions, Json
from headway.agents.outcome import EpisodeFailedError
from headway.agents.time_left import TimeLeft
from headway.agents.worker_calls import observed_error
from headway.config.agents import address
from headway.config.tables import Deadlines
from headway.data.pictures import Urls
from headway.runtime.http import is_local
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, follow, in_background, now, pause, wait
from headway.types import Failure, Task
from headway.utils.text import shorten, summarize
from headway.workers.outages import MOST_OUTAGES
from headway.workers.values import value_of

_ADVICE = "Look at that server's own log. If it is only slow, raise deadlines.tool."
_CLOSE_SECONDS = 2.0


class _FullError(Exception):
    """The server has all the sessions that it takes."""

    def __init__(self, sessions: int) -> None:
        super().__init__()
        self.sessions = sessions


class OpenEnvGames:
    """The Games of a server. They run in the controller, whose loop can answer the server's pings at any time."""

    def __init__(self, url: str, deadlines: Deadlines, reporter: Reporter) -> None:
        self._url = URL(url)
        self._deadlines = deadlines
        self._reporter = reporter
        connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(connector=connector, trust_env=not is_local(url))
        self._actions = Actions({})
        self._sessions = 0  # open, or being tried
        self._playing = 0  # of those, the ones that the server has accepted
        self._most_sessions = math.inf
        self._session_ended = now()
        self.remote = Remote("OpenEnv server", f"at {address(url)}", self._probe, deadlines, reporter)

    async def close(self) -> None:
        self.remote.close()
        await wait(self._http.close(), what="the end of its connections", whom="OpenEnv", seconds=self._deadlines.stall)

    @contextlib.asynccontextmanager
    async def game(self, task: Task, pictures: Urls | None) -> AsyncIterator[Game]:
        session = await follow(self._begin(task), what="a session", whom=f"the {self.remote.name}")
        self._playing += 1
        try:
            yield session
        except DownError as error:
            await self.remote.recover()
            raise self._lost(error) from None
        finally:
            self._playing -= 1
            self._session_ended = now()
            await self._end(session)

    async def _begin(self, task: Task) -> _Session:
        """Reset a new session. That is harmless to repeat, so it waits for room and through outages."""
        began, outages = now(), 0
        while True:
            await self.remote.ready()
            while self._sessions >= self._most_sessions:  # behind episodes that have deadlines
                await pause(0.02)
            self._sessions += 1
            session = _Session(self.remote.name, self._actions, self._deadlines)
            try:
                async with contextlib.AsyncExitStack() as unless_it_works:
                    unless_it_works.push_async_callback(self._end, session)
                    await session.reset(self._http, self._url / "ws", task)
                    unless_it_works.pop_all()
                return session
            except _FullError as full:
                await self._wait_for_room(full.sessions, since=max(began, self._session_ended))
            except DownError as error:
                outages += 1
                if not await self.remote.recover() or outages > MOST_OUTAGES:
                    raise self._lost(error) from None

    async def _end(self, session: _Session) -> None:
        try:
            await session.close()
        finally:
            self._sessions -= 1

    async def _wait_for_room(self, sessions: int, since: float) -> None:
        self._most_sessions = sessions
        self._reporter.warn_once(
            "openenv-full",
            f"The {self.remote.name} takes {sessions} at once, so episodes queue. Raise its max_concurrent_envs.",
        )
        if not self._playing and now() - since > self._deadlines.outage:
            error = DownError(f"has had no free session for {self._deadlines.outage:.0f} s (deadlines.outage)")
            raise await self.remote.giving_up(error, "Something else is using it. Free a session, and resume.")
        await pause(0.1)

    def _lost(self, error: DownError) -> EpisodeFailedError:
        return EpisodeFailedError(self.remote.name, Failure(kind="lost", what=str(error), remote=True), _ADVICE)

    async def _probe(self) -> None:
        seconds = self._deadlines.tool
        try:
            schema = await wait(self._get_schema(), what="its schema", whom=f"the {self.remote.name}", seconds=seconds)
            self._actions = Actions(schema["action"])
        except OverdueError:
            raise DownError(f"gave no schema in {seconds:.1f} s") from None
        except aiohttp.ClientResponseError as error:
            raise DownError(f"answered {error.status} for /schema, where OpenEnv describes its actions") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise DownError(f"could not be reached ({summarize(error)})") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DownError("answered /schema with something other than OpenEnv's schema") from None

    async def _get_schema(self) -> Any:
        async with self._http.get(self._url / "schema", raise_for_status=True) as response:
            return json.loads(await response.read())


class _Session:
    """A Game on one WebSocket. Its methods raise DownError."""

    def __init__(self, name: str, actions: Actions, deadlines: Deadlines) -> None:
        self._name = name
        self._actions = actions
        self._time = TimeLeft(deadlines)
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._next: asyncio.Task[aiohttp.WSMessage] | None = None  # while it is pending, pings are answered
        self.opening = ""

    async def reset(self, http: aiohttp.ClientSession, url: URL, task: Task) -> None:
        """Raises _FullError too."""
        self._socket = await self._bounded(http.ws_connect(url, max_msg_size=64 << 20), "a session")
        self._listen()
        observation = (await self._exchange("reset", openenv_wire.reset_arguments(task))).observation
        self.opening = "\n\n".join(filter(None, [str(observation), self._actions.instructions]))

    async def step(self, reply: str) -> Step:
        action = self._actions.of(reply)
        if action is None:
            return Step(observed_error("Reply with a JSON object."), 0.0, False)
        return await self._exchange("step", action)

    async def close(self) -> None:
        if self._next:
            self._next.cancel()
        if self._socket:
            with contextlib.suppress(OverdueError, aiohttp.ClientError):
                await wait(self._socket.close(), what="its end", whom=f"the {self._name}", seconds=_CLOSE_SECONDS)

    def _listen(self) -> None:
        assert self._socket
        self._next = in_background(self._socket.receive())

    async def _exchange(self, kind: str, data: Json) -> Step:
        assert self._socket and self._next
        with contextlib.suppress(DownError):  # a server that is full has answered and hung up already
            await self._bounded(self._socket.send_json({"type": kind, "data": data}), "room")
        message = await self._bounded(self._next, f"a {kind}")
        if message.type != aiohttp.WSMsgType.TEXT:
            raise DownError("closed the connection")
        self._listen()
        try:
            return self._read(kind, json.loads(message.data))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DownError(f"answered a {kind} with {shorten(message.data, 200)}") from None

    def _read(self, kind: str, answer: Json) -> Step:
        data = answer["data"]
        if answer["type"] != "error":
            reward = value_of(data.get("reward"))
            if isinstance(reward, Failure | list):
                raise ValueError
            return Step(openenv_wire.text_of(data["observation"]), reward or 0.0, bool(data.get("done")))
        if data["code"] == "CAPACITY_REACHED":
            raise _FullError(max(1, int(data.get("max_sessions", 1))))
        if data["code"] == "VALIDATION_ERROR" and kind == "step":
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in data.get("errors", [])]
            return Step(observed_error("; ".join(problems) or data["message"]), 0.0, False)
        failure = Failure(kind="raised", what=f"failed in a {kind}: {shorten(data['message'], 300)}")
        raise EpisodeFailedError(self._name, failure, "Have it answer whatever the model may say.")

    async def _bounded(self, work: Any, what: str) -> Any:
        with self._time.for_a_call() as seconds:
            try:
                return await wait(work, what=what, whom=f"the {self._name}", seconds=seconds)
            except OverdueError:
                raise DownError(f"gave no answer in {seconds:.1f} s when asked for {what}") from None
            except (aiohttp.ClientError, OSError) as error:
                raise DownError(f"could not be reached ({summarize(error)})") from None
