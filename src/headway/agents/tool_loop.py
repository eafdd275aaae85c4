"""headway's own agent: let the model speak, run the tools that it calls, show it the results, and go round again."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from headway.agents import worker_calls
from headway.agents.chat import calls_of, with_objects
from headway.agents.mcp_client import McpClient
from headway.agents.outcome import EpisodeFailedError, EpisodeResult, own_reward
from headway.agents.parsing import Schema
from headway.agents.transcript import LimitError, Transcript
from headway.config.config import Config
from headway.errors import InputError, did_you_mean
from headway.runtime.process.supervised import Supervised
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import now
from headway.types import Failure, Message, Task
from headway.utils.text import cut_middle
from headway.workers import outages
from headway.workers.calls import WorkerCall
from headway.workers.outages import MOST_OUTAGES, Outages
from headway.workers.pool import Pool

_ADVICE = (
    "If it is only slow, raise deadlines.tool (deadlines.episode bounds all of an episode's calls together). "
    "If calling it twice is harmless, set its retry = true."
)
_NO_SPARE = (
    "No other process was to be had, so it ran in its environment's, and the environment was lost with it. "
    "Let several processes import its file, or raise deadlines.tool if it is only slow."
)


@dataclass(frozen=True, slots=True)
class Offer:
    """A tool, and where it runs: on an MCP server, in the episode's environment, or else in the pool."""

    schema: Schema
    retry: bool = False
    server: McpClient | None = None
    environment: str | None = None


class ToolLoop:
    def __init__(self, config: Config, workers: Pool, reporter: Reporter, waits: Outages) -> None:
        self.config, self.workers, self.reporter, self.outages = config, workers, reporter, waits
        self.good_calls: dict[str, worker_calls.CallTool] = {}  # the latest success of each tool that may be retried
        self._offers: dict[str | None, dict[str, Offer]] = {}  # by environment, then by name
        self.snapshots = False  # whether a reward wants to see the environments

    async def gather_tools(self, servers: list[McpClient]) -> None:
        """Raises InputError."""
        common = [Offer(s, link.may_retry(s["function"]["name"]), link) for link in servers for s in link.tools()]
        for tool in self.config.tools:
            common += [
                Offer(schema, tool.retry) for schema in await self._describe(worker_calls.tool_key(tool.use.name))
            ]
        keys: list[str | None] = [worker_calls.environment_key(name) for name in self.config.factories]
        for key in keys or [None]:
            offers = common + [Offer(schema, environment=key) for schema in (await self._describe(key) if key else [])]
            names = [offer.schema["function"]["name"] for offer in offers]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise InputError(f'Two tools are called "{twice}". Rename one, or leave one out with mcp.only.')
            self._offers[key] = dict(zip(names, offers, strict=True))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for offers in self._offers.values() for name in offers))

    async def play(self, task: Task, messages: list[Message], transcript: Transcript) -> EpisodeResult:
        key = self._environment_of(task)
        async with self.workers.lease(f"the {key}") if key else contextlib.nullcontext() as home:
            episode = _Episode(self, self._offers[key], home)
            if key:
                added = await episode.at_home(
                    worker_calls.ResetEnvironment(key, {**task.columns, "prompt": task.prompt})
                )
                messages = [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}{added}"}]
            await episode.converse(list(map(with_objects, messages)), transcript)
            if not key:
                return EpisodeResult()
            reward, snapshot = await episode.at_home(worker_calls.FinishEpisode(key, self.snapshots))
            return EpisodeResult(own_reward(key, reward), snapshot)

    def _environment_of(self, task: Task) -> str | None:
        if not self.config.environments:
            return next(iter(self._offers))
        if (name := str(task.columns.get("environment"))) not in (known := self.config.environments):
            raise InputError(f'Row {task.row} names the environment "{name}". Give one of: {", ".join(known)}.')
        return worker_calls.environment_key(name)

    async def _describe(self, key: str) -> list[Schema]:
        async with self.workers.lease(f"the {key}") as child:
            answer = await self.workers.ask(
                child, worker_calls.DescribeTools(key), what=f"the {key}", seconds=self.config.deadlines.startup
            )
        if isinstance(answer, Failure):
            raise InputError(answer.what if answer.what.startswith("The ") else f"The {key} {answer.what}.")
        return list(answer)


class _Episode:
    def __init__(self, loop: ToolLoop, offers: Mapping[str, Offer], home: Supervised | None) -> None:
        self._loop, self._offers, self._home, self._config = loop, offers, home, loop.config
        self._left = loop.config.deadlines.episode  # time spent queueing or in an outage is not the episode's

    async def converse(self, messages: list[Message], transcript: Transcript) -> None:
        tools, bounds = [offer.schema for offer in self._offers.values()], self._config.episodes
        while True:
            try:
                said = await transcript.speak(messages, tools)
            except LimitError as error:
                if transcript.turns:
                    return
                failure = Failure(kind="too-long", what=f"is too long with its tools. {error}")
                raise EpisodeFailedError("prompt", failure, "Raise that limit, or lower max_prompt_tokens.") from None
            calls = calls_of(said.message)
            if not (calls or said.error):
                return
            if len(transcript.turns) == bounds.max_turns:  # the model would never see the results
                transcript.cut_off = True
                return
            messages.append(said.message)
            if said.error:
                messages.append({"role": "tool", "name": "error", "content": worker_calls.observed_error(said.error)})
            for call, (name, arguments) in zip(said.message.get("tool_calls", []), calls, strict=True):
                result = cut_middle(await self._use(name, arguments), bounds.max_tool_chars)
                messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": result})

    async def at_home(self, errand: WorkerCall) -> Any:
        """Reset or conclude the environment. A reset is harmless to repeat, so it is made again after an outage."""
        assert self._home
        for _ in range(MOST_OUTAGES):
            await self._loop.outages.ready(errand.name)
            if not isinstance(answer := await self._ask(self._home, errand), Failure):
                return answer
            if not (
                await self._wait_if_down(errand.name, answer) and isinstance(errand, worker_calls.ResetEnvironment)
            ):
                break
        raise EpisodeFailedError(errand.name, answer, "The stack shows where reset or get_reward stood.", vars(errand))

    async def _use(self, name: str, arguments: dict[str, Any]) -> str:
        if (offer := self._offers.get(name)) is None:
            return worker_calls.observed_error(
                f"There is no tool {cut_middle(name, 60)}.{did_you_mean(name[:60], self._offers)}"
            )
        who = f"tool {name}" + (f" of the {offer.server.remote.name}" if offer.server else "")
        retries, waited = int(offer.retry), 0
        while not isinstance(
            result := await self._call(offer, who, worker_calls.CallTool(name, arguments, offer.environment)), str
        ):
            homeless = self._home is not None and self._home.ended.done()
            again = "Calling it once more." if retries and not homeless else "Its episode will be left out."
            self._loop.reporter.warn_once(who, f"The {who} {result.what}. {again}")
            if homeless:
                raise EpisodeFailedError(who, result, _NO_SPARE if offer.retry else _ADVICE, arguments)
            was_down = await (offer.server.remote.recover() if offer.server else self._wait_if_down(who, result))
            if was_down and offer.retry and waited < MOST_OUTAGES:
                waited += 1
            elif retries:
                retries -= 1
            else:
                raise EpisodeFailedError(who, replace(result, remote=result.remote or was_down), _ADVICE, arguments)
        return result

    async def _call(self, offer: Offer, who: str, errand: worker_calls.CallTool) -> str | Failure:
        if offer.server:
            await offer.server.remote.ready()
            began = now()
            result = await offer.server.call(errand.name, errand.arguments, self._seconds)
            self._left -= now() - began
            return result
        await self._loop.outages.ready(who)
        async with self._process(who, away_from_home=offer.retry) as child:
            result = await self._ask(child, errand)
        if offer.retry and isinstance(result, str) and not worker_calls.is_observed_error(result):
            self._loop.good_calls[who] = errand
        return result

    @contextlib.asynccontextmanager
    async def _process(self, who: str, *, away_from_home: bool) -> AsyncIterator[Supervised]:
        """Yield a process for one call. An episode that holds one for its environment never queues for another.

        A call that may be retried gets a spare process if there is one, so that the environment outlives its loss.
        """
        workers = self._loop.workers
        if self._home is None:
            async with workers.lease(f"the {who}") as child:
                yield child
        else:
            async with workers.spare(f"the {who}") if away_from_home else contextlib.nullcontext() as spare:
                yield spare or self._home

    async def _wait_if_down(self, who: str, failure: Failure) -> bool:
        """Return once the server behind the user's code is up, and whether it had been down.

        It is tried with a bare connection, and where a tool may be retried, with a call that has succeeded before.
        """
        workers, good = self._loop.workers, self._loop.good_calls.get(who)
        if not (failure.address or (good and (failure.remote or failure.kind == "overdue"))):
            return False

        async def probe() -> None:
            async with self._process(who, away_from_home=good is not None) as child:
                await outages.try_connecting(workers, child, failure)
                if good and child is not self._home:
                    seconds = self._config.deadlines.tool
                    result = await workers.ask(child, good, what=f"a trial of the {who}", seconds=seconds)
                    if isinstance(result, Failure):
                        raise outages.down(result)

        return await self._loop.outages.recover(who, probe)

    async def _ask(self, child: Supervised, errand: WorkerCall) -> Any:
        began = now()
        answer = await self._loop.workers.ask(child, errand, what=f"the tool {errand.name}", seconds=self._seconds)
        self._left -= now() - began
        return answer

    @property
    def _seconds(self) -> float:
        return max(0.01, min(self._config.deadlines.tool, self._left))
