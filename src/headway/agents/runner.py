"""Everything that episodes with turns need, and the playing of a round of them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import numpy as np

from headway.agents import worker_calls
from headway.agents.chat import Chat
from headway.agents.mcp_client import McpClient
from headway.agents.outcome import EpisodeFailedError, EpisodeResult
from headway.agents.parsing import Parsed, Schema
from headway.agents.tool_loop import ToolLoop
from headway.agents.transcript import Transcript, TurnSampler
from headway.config.config import Config
from headway.data.renderer import TemplateError
from headway.events import Incident
from headway.runtime.http import is_local
from headway.runtime.launch.launcher import LocalSite, Site
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import each, together
from headway.types import Failure, Rollout, Task, common_length
from headway.utils.text import shorten
from headway.workers.calls import Setup, Signature
from headway.workers.outages import Outages
from headway.workers.pool import Pool
from headway.workers.run_code import RunCode
from headway.workers.signatures import FunctionSpec

if TYPE_CHECKING:
    from headway.agents.endpoint import Endpoint
    from headway.agents.own_agent import OwnAgent

_HOPELESS = 8  # episodes in a row that time out, beyond the two rounds of slow ones that may end together


class EpisodeRunner:
    _player: ToolLoop | OwnAgent

    def __init__(
        self, config: Config, launch: Launch, reporter: Reporter, site: Callable[[], Site], outages: Outages
    ) -> None:
        self._config, self._launch, self._reporter, self._site, self._outages = config, launch, reporter, site, outages
        self._parsers = Pool(launch, Setup({}, []), 2, reporter)
        self._servers = [McpClient(server, launch, config.deadlines, reporter) for server in config.mcp]
        self._workers: Pool | None = None
        self._endpoint: Endpoint | None = None

    async def start(
        self, search_path: list[str], code: RunCode, *, patiently: bool, snapshots: bool
    ) -> dict[str, Signature]:
        """Import the code and try every server. Return the functions' signatures. Raises InputError."""
        config, launch, site = self._config, self._launch, self._site
        functions = {worker_calls.tool_key(tool.use.name): FunctionSpec(tool.use) for tool in config.tools}
        functions |= {
            worker_calls.environment_key(name): FunctionSpec(factory) for name, factory in config.factories.items()
        }
        if config.agent:
            from headway.agents.endpoint import Endpoint

            functions[worker_calls.AGENT] = FunctionSpec(config.agent)
            self._endpoint = Endpoint(self._reporter)
            await self._endpoint.start(config.episodes.host)
            launch = replace(launch, environment=_without_proxy(self._endpoint.url))
            site = LocalSite if is_local(self._endpoint.url) else site
        # An episode that holds a process for its environment may use a spare one for a tool that can be retried.
        size = config.episodes.concurrency * (2 if config.factories and any(t.retry for t in config.tools) else 1)
        setup, outage = Setup(functions, search_path, code.began), config.deadlines.outage
        self._workers = Pool(launch, setup, size, self._reporter, site, user_files=code.files, outage=outage)
        signatures = await self._workers.start()
        await together(server.remote.try_first(patiently=patiently) for server in self._servers)
        if self._endpoint:
            from headway.agents.own_agent import OwnAgent

            self._player = OwnAgent(
                config, self._workers, self._endpoint, signatures[worker_calls.AGENT], self._outages
            )
        else:
            self._player = ToolLoop(config, self._workers, self._reporter, self._outages)
            self._player.snapshots = snapshots
            await self._player.gather_tools(self._servers)
            self._reporter.notice(f"Tools: {shorten(', '.join(self._player.names), 500) or 'none'}")
        return signatures

    async def close(self) -> None:
        parts = [self._workers, self._parsers, *self._servers, self._endpoint]
        await together(part.close() for part in parts if part)

    async def play(
        self,
        tasks: Sequence[Task],
        seeds: list[list[int]],
        chat: Chat,
        sample: TurnSampler,
        ended: Callable[[int], None],
    ) -> list[list[Rollout]]:
        """Play an episode for each seed. They move independently; ended(number) is told as each is done."""
        places = [(group, seed) for group, own in enumerate(seeds) for seed in own]
        timeouts = 0

        async def one(number: int) -> tuple[Transcript, EpisodeResult | EpisodeFailedError]:
            nonlocal timeouts
            task, transcript = (
                tasks[places[number][0]],
                Transcript(number, places[number][1], chat, self._config, sample, self._parse),
            )
            try:
                ending = await self._player.play(task, chat.renderer.messages(task.prompt), transcript)
                timeouts = 0
                return transcript, ending
            except TemplateError as error:
                lost = EpisodeFailedError(
                    "episode", Failure(kind="refused", what=str(error)), 'Try episodes.tool_format = "prompted".'
                )
            except EpisodeFailedError as error:
                lost = error
            finally:
                ended(number)
            incident = self._incident(lost, task, transcript)
            await self._reporter.episode_failed(incident)
            timeouts += lost.failure.kind == "overdue"
            if timeouts >= _HOPELESS + 2 * self._config.episodes.concurrency:
                action = f"Gave up, because {timeouts} episodes in a row timed out."
                raise await self._reporter.giving_up(replace(incident, kind="gave-up-episodes", action=action))
            return transcript, lost

        played = iter(await each(range(len(places)), one, at_once=self._config.episodes.concurrency))
        return [_rollouts(group, task, [next(played) for _ in seeds[group]]) for group, task in enumerate(tasks)]

    async def _parse(self, text: str, tools: list[Schema]) -> Parsed:
        """A text that defeats the parser is the model's doing, so it is told so."""
        for _ in range(2):
            async with self._parsers.lease("the parser") as child:
                errand, seconds = worker_calls.ParseToolCalls(text, tools), self._config.deadlines.tool
                if isinstance(
                    answer := await self._parsers.ask(child, errand, what=errand.name, seconds=seconds), Parsed
                ):
                    return answer
        return Parsed(text, error="The tool call could not be read.")

    def _incident(self, lost: EpisodeFailedError, task: Task, transcript: Transcript) -> Incident:
        failure, score = lost.failure, self._config.recovery.failed_score
        given = {"call": lost.given, "columns": task.columns, "messages": transcript.conversation or task.prompt}
        return Incident(
            kind=f"{lost.who}-{failure.kind}",
            summary=f"The {lost.who} {shorten(failure.what, 400).rstrip('.')}, in an episode on row {task.row}.",
            action="That episode was left out." if score is None else "That episode was given recovery.failed_score.",
            advice=lost.advice,
            evidence={**failure.evidence, "Input": json.dumps(given, indent=1, ensure_ascii=False, default=str)},
        )


def _without_proxy(url: str) -> dict[str, str]:
    """Return the variables that keep an agent's requests to this URL away from any proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    direct = listed if listed.strip() == "*" else ",".join(filter(None, [listed, urlsplit(url).hostname]))
    return {"no_proxy": direct, "NO_PROXY": direct}


def _rollouts(
    group: int, task: Task, played: list[tuple[Transcript, EpisodeResult | EpisodeFailedError]]
) -> list[Rollout]:
    """The group's prompt is whatever the first turns of all its episodes had in common."""
    firsts = [transcript.turns[0].context for transcript, _ in played if transcript.turns] or [task.prompt_ids.tolist()]
    prompt = firsts[0][: min(common_length(firsts[0], first) for first in firsts)]
    task = replace(task, prompt_ids=np.array(prompt, np.int32))
    return [
        Rollout(
            group=group,
            task=task,
            completion=transcript.completion(prompt),
            text=transcript.turns[-1].message["content"] if transcript.turns else "",
            history=transcript.conversation,
            own_reward=ending.reward if isinstance(ending, EpisodeResult) else None,
            environment=ending.environment if isinstance(ending, EpisodeResult) else None,
            failure=replace(ending.failure, what=str(ending)) if isinstance(ending, EpisodeFailedError) else None,
        )
        for transcript, ending in played
    ]
