"""Start the processes and servers that multi-turn episodes need, and play groups of episodes."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import numpy as np

from headway.agents import agent_calls, worker_calls
from headway.agents.chat import Chat
from headway.agents.gyms import game_calls
from headway.agents.gyms.in_workers import WorkerGames
from headway.agents.gyms.loop import GymLoop
from headway.agents.mcp_client import McpClient
from headway.agents.outcome import EpisodeFailedError, EpisodeResult
from headway.agents.parsing import Parsed, Schema
from headway.agents.python_tool import PythonToolSpec
from headway.agents.shared_processes import PlayAgainError
from headway.agents.tool_loop import ToolLoop
from headway.agents.transcript import CompletedTurn, Transcript, TurnSampler
from headway.config.agents import PYTHON_TOOL
from headway.config.config import Config
from headway.config.functions import Function
from headway.data.renderer import PictureRefusedError, TemplateError
from headway.events import Incident
from headway.picture import between
from headway.runtime.http import is_local
from headway.runtime.launch.launcher import LocalSite, Site
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import Slots, together
from headway.types import Failure, Rollout, Task, common_length
from headway.utils.text import shorten
from headway.workers.calls import Setup, Signature, Spec
from headway.workers.outages import Outages
from headway.workers.pool import Pool
from headway.workers.run_code import RunCode
from headway.workers.signatures import FunctionSpec

if TYPE_CHECKING:
    from headway.agents.endpoint.server import Endpoint
    from headway.agents.gyms.openenv import OpenEnvGames
    from headway.agents.own_agent import OwnAgent

# Episodes in a row that time out, beyond the two rounds of slow ones that may end together.
_TIMEOUTS_BEFORE_GIVING_UP = 8
_PROCESSES_FOR_SUSPECTS = 4  # beside the shared ones, for episodes that are played again by themselves
_SHARED_TRIES = 3

_TEMPLATE_ADVICE = 'Try episodes.tool_format = "prompted".'
_UNSENT = "Row {row} has a picture, and the agent sent the model none. Send it as an image_url part with a data URL."
_PICTURE_ADVICE = "Give the model pictures that its processor takes, and no text that holds their placeholder."

_Played = tuple[Transcript, EpisodeResult | EpisodeFailedError]


class EpisodeRunner:
    """Plays multi-turn episodes with a `ToolLoop`, a `GymLoop` or the user's `OwnAgent`, and makes rollouts of them."""

    _player: ToolLoop | GymLoop | OwnAgent

    def __init__(
        self, config: Config, launch: Launch, reporter: Reporter, site: Callable[[], Site], outages: Outages
    ) -> None:
        self._config = config
        self._launch = launch
        self._reporter = reporter
        self._site = site
        self._outages = outages
        self._parsers = Pool(launch, Setup({}, [], call_modules=[worker_calls.__name__]), 2, reporter)
        self._servers = [McpClient(server, launch, config.deadlines, reporter) for server in config.mcp]
        self._workers: Pool | None = None
        self._endpoint: Endpoint | None = None
        self._agent: OwnAgent | None = None
        self._openenv: OpenEnvGames | None = None
        self._slots = Slots(config.episodes.concurrency)
        self._numbers = itertools.count()
        self._timeouts = 0  # episodes in a row

    async def start(
        self, search_path: list[str], code: RunCode, *, patiently: bool, snapshots: bool
    ) -> dict[str, Signature]:
        """Import the code and try every server. Return the functions' signatures. Raises InputError."""
        config = self._config
        launch = self._launch
        site = self._site
        functions = _functions_of(config)
        if config.agent:
            from headway.agents.endpoint.server import Endpoint

            self._endpoint = Endpoint()
            await self._endpoint.start(config.episodes.host)
            launch = replace(launch, environment=_without_proxy(self._endpoint.url))
            if is_local(self._endpoint.url):
                site = LocalSite
        size = config.episodes.concurrency
        if config.agent and config.episodes.per_process > 1:
            size = math.ceil(size / config.episodes.per_process) + _PROCESSES_FOR_SUSPECTS
        if config.factories and any(tool.retry for tool in config.tools):
            # An episode that holds a process for its environment may use a spare one for a tool that can be retried.
            size *= 2
        calls = agent_calls if config.agent else game_calls if config.gym else worker_calls
        setup = Setup(functions, search_path, code.began, call_modules=[calls.__name__])
        outage = config.deadlines.outage
        self._workers = Pool(launch, setup, size, self._reporter, site, user_files=code.files, outage=outage)
        signatures = await self._workers.start()
        await together(server.remote.try_first(patiently=patiently) for server in self._servers)
        if self._endpoint:
            from headway.agents.own_agent import OwnAgent

            signature = signatures[worker_calls.AGENT]
            self._agent = OwnAgent(config, self._workers, self._endpoint, signature, self._outages, self._reporter)
            self._player = self._agent
        elif isinstance(config.gym, str):
            from headway.agents.gyms.openenv import OpenEnvGames

            self._openenv = OpenEnvGames(config.gym, config.deadlines, self._reporter)
            await self._openenv.remote.try_first(patiently=patiently)
            self._player = GymLoop(self._openenv, config.episodes)
        elif config.gym:
            games = WorkerGames(config.deadlines, self._workers, self._outages)
            await games.check()
            self._player = GymLoop(games, config.episodes)
        else:
            self._player = ToolLoop(config, self._workers, self._reporter, self._outages)
            self._player.snapshots = snapshots
            await self._player.gather_tools(self._servers)
            self._reporter.notice(f"Tools: {shorten(', '.join(self._player.names), 500) or 'none'}")
        return signatures

    def tools_for(self, task: Task) -> list[Schema]:
        """Return the tools that are offered for a task. An agent names its own in each request."""
        return self._player.schemas(task) if isinstance(self._player, ToolLoop) else []

    async def close(self) -> None:
        if self._agent:
            self._agent.close()
        parts = [self._workers, self._parsers, *self._servers, self._endpoint, self._openenv]
        await together(part.close() for part in parts if part)

    async def play(
        self, group: int, task: Task, seeds: list[int], chat: Chat, sample: TurnSampler, ended: Callable[[int], None]
    ) -> list[Rollout]:
        """Play an episode for each seed, and return their rollouts. Those of all groups take turns for the slots.

        The episodes move independently, and ended(number) is called as each is done.
        """

        async def play_one(seed: int) -> _Played:
            async with self._slots.held():
                alone, tries = False, 0
                while True:
                    number = next(self._numbers)
                    transcript = Transcript(number, seed, chat, self._config.sampling, sample, self._parse)
                    transcript.alone = alone
                    try:
                        return await self._play(task, transcript, chat)
                    except PlayAgainError as again:
                        tries += 1
                        alone = again.alone or tries >= _SHARED_TRIES
                    finally:
                        for server in self._servers:
                            server.leave(number)
                        ended(number)

        return _rollouts(group, task, await together(map(play_one, seeds)))

    async def _play(self, task: Task, transcript: Transcript, chat: Chat) -> _Played:
        try:
            ending = await self._player.play(task, chat.renderer.messages(task.shown), transcript)
            self._timeouts = 0
            if task.pictures and not any(turn.pictures for turn in transcript.turns):
                self._reporter.warn_once("unsent", _UNSENT.format(row=task.row))
            return transcript, ending
        except TemplateError as error:
            failure = Failure(kind="refused", what=str(error))
            advice = _PICTURE_ADVICE if isinstance(error, PictureRefusedError) else _TEMPLATE_ADVICE
            lost = EpisodeFailedError("episode", failure, advice)
        except EpisodeFailedError as error:
            lost = error
        incident = self._incident(lost, task, transcript)
        await self._reporter.episode_failed(incident)
        if lost.failure.kind == "overdue":
            self._timeouts += 1
        if self._timeouts >= _TIMEOUTS_BEFORE_GIVING_UP + 2 * self._config.episodes.concurrency:
            action = f"Gave up, because {self._timeouts} episodes in a row timed out."
            raise await self._reporter.giving_up(replace(incident, kind="gave-up-episodes", action=action))
        return transcript, lost

    async def _parse(self, text: str, tools: list[Schema], start: int) -> Parsed:
        """Parse a completion's tool calls in a worker, with two tries.

        A text that hangs or crashes the parser is the model's doing, so the model is shown an error.
        """
        call = worker_calls.ParseToolCalls(text, tools, start)
        for _ in range(2):
            async with self._parsers.lease("the parser") as child:
                answer = await self._parsers.ask(child, call, what=call.name, seconds=self._config.deadlines.tool)
                if isinstance(answer, Parsed):
                    return answer
        return Parsed(text, error="The tool call could not be read.")

    def _incident(self, lost: EpisodeFailedError, task: Task, transcript: Transcript) -> Incident:
        failure = lost.failure
        score = self._config.recovery.failed_score
        given = {"call": lost.given, "columns": task.columns, "messages": transcript.conversation or task.prompt}
        return Incident(
            kind=f"{lost.who}-{failure.kind}",
            summary=f"The {lost.who} {shorten(failure.what, 400).rstrip('.')}, in an episode on row {task.row}.",
            action="That episode was left out." if score is None else "That episode was given recovery.failed_score.",
            advice=lost.advice,
            evidence={**failure.evidence, "Input": json.dumps(given, indent=1, ensure_ascii=False, default=str)},
        )


def _functions_of(config: Config) -> dict[str, Spec]:
    """Return what the workers that play episodes have to load."""
    functions: dict[str, Spec] = {}
    for tool in config.tools:
        spec = PythonToolSpec(config.sandbox) if tool.use.spec == PYTHON_TOOL else FunctionSpec(tool.use)
        functions[worker_calls.tool_key(tool.use.name)] = spec
    for name, factory in config.factories.items():
        functions[worker_calls.environment_key(name)] = FunctionSpec(factory)
    for name, function in ((worker_calls.AGENT, config.agent), (game_calls.GYM, config.gym)):
        if isinstance(function, Function):
            functions[name] = FunctionSpec(function)
    return functions


def _without_proxy(url: str) -> dict[str, str]:
    """Return the variables that keep an agent's requests to this URL away from any proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    direct = listed if listed.strip() == "*" else ",".join(filter(None, [listed, urlsplit(url).hostname]))
    return {"no_proxy": direct, "NO_PROXY": direct}


def _shared_length(a: CompletedTurn, b: CompletedTurn) -> int:
    """Return how many tokens two contexts begin with alike. They part before any picture that they do not share."""
    same = common_length(a.pictures, b.pictures)
    unshared = [placed.start for placed in (*a.pictures[same:], *b.pictures[same:])]
    return min([common_length(a.context, b.context), *unshared])


def _rollouts(group: int, task: Task, played: list[_Played]) -> list[Rollout]:
    """Return one group's episodes as rollouts. Their prompt is whatever all their first turns had in common."""
    if first_turns := [transcript.turns[0] for transcript, _ in played if transcript.turns]:
        first = first_turns[0]
        shared = min(_shared_length(first, turn) for turn in first_turns)
        prompt_ids = np.array(first.context[:shared], np.int32)
        task = replace(task, prompt_ids=prompt_ids, pictures=between(first.pictures, 0, shared))
    prompt = task.prompt_ids.tolist()
    return [
        Rollout(
            group=group,
            task=task,
            completion=transcript.completion(prompt, task.pictures),
            text=transcript.turns[-1].message["content"] if transcript.turns else "",
            tagged_text=transcript.turns[-1].tagged_text if transcript.turns else "",
            history=transcript.conversation,
            own_reward=ending.reward if isinstance(ending, EpisodeResult) else None,
            environment=ending.environment if isinstance(ending, EpisodeResult) else None,
            bad_reply=ending.bad_reply if isinstance(ending, EpisodeResult) else None,
            failure=replace(ending.failure, what=str(ending)) if isinstance(ending, EpisodeFailedError) else None,
        )
        for transcript, ending in played
    ]
