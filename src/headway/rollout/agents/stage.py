"""Everything that episodes with turns need, and the playing of a round of them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from headway.core.config import Config
from headway.core.events import Incident
from headway.core.text import shorten
from headway.core.types import Task, common_length
from headway.rollout import pool
from headway.rollout.agents import errands
from headway.rollout.agents.chat import Chat, TemplateError
from headway.rollout.agents.mcp_link import McpLink
from headway.rollout.agents.outcome import Ending, LostError
from headway.rollout.agents.parsing import Parsed, Schema
from headway.rollout.agents.tool_loop import ToolLoop
from headway.rollout.agents.transcript import Sampler, Transcript
from headway.rollout.calls import Failure, Setup
from headway.rollout.pool import Pool
from headway.rollout.prompts import Prompter
from headway.rollout.rewards import Attempt
from headway.runtime.launcher import LOOPBACK, Here, Site
from headway.runtime.reporter import Reporter
from headway.runtime.supervised import Launch
from headway.runtime.waiting import each, together

if TYPE_CHECKING:
    from headway.rollout.agents.endpoint import Endpoint
    from headway.rollout.agents.own_agent import OwnAgent


class Stage:
    _player: ToolLoop | OwnAgent

    def __init__(
        self, config: Config, launch: Launch, search_path: list[str], reporter: Reporter, site: Callable[[], Site]
    ) -> None:
        self._config, self._reporter = config, reporter
        functions = {errands.tool_key(tool.use.name): tool.use for tool in config.tools}
        functions |= {errands.environment_key(name): factory for name, factory in config.factories.items()}
        if config.agent:
            functions[errands.AGENT] = config.agent
            direct = ",".join(
                filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), config.episodes.host])
            )
            launch = replace(launch, environment={"no_proxy": direct, "NO_PROXY": direct})
            site = Here if config.episodes.host == LOOPBACK else site
        # An episode that holds a process for its environment may need another for a tool that can be retried.
        self._workers = Pool(launch, Setup(functions, search_path), config.episodes.concurrency + 1, reporter, site)
        self._parsers = Pool(launch, Setup({}, []), 2, reporter)
        self._servers = [McpLink(server, launch, config.deadlines, reporter) for server in config.mcp]
        self._endpoint: Endpoint | None = None

    async def start(self, *, patiently: bool, snapshots: bool) -> list[str]:
        """Import the code and try every server. Return the code's fingerprints. Raises InputError."""
        signatures = await self._workers.start()
        await together(server.remote.try_first(patiently=patiently) for server in self._servers)
        if self._config.agent:
            from headway.rollout.agents.endpoint import Endpoint
            from headway.rollout.agents.own_agent import OwnAgent

            self._endpoint = Endpoint(self._reporter)
            await self._endpoint.start(self._config.episodes.host)
            self._player = OwnAgent(self._config, self._workers, self._endpoint, signatures[errands.AGENT])
        else:
            self._player = ToolLoop(self._config, self._workers, self._reporter)
            self._player.snapshots = snapshots
            await self._player.gather_tools(self._servers)
            self._reporter.notice(f"Tools: {shorten(', '.join(self._player.names), 500) or 'none'}")
        return [signature.fingerprint for signature in signatures.values()]

    async def close(self) -> None:
        parts = [self._workers, self._parsers, *self._servers, *filter(None, [self._endpoint])]
        await together(part.close() for part in parts)  # type: ignore[attr-defined]

    async def play(
        self,
        tasks: Sequence[Task],
        seeds: list[list[int]],
        prompter: Prompter,
        chat: Chat,
        sample: Sampler,
        ended: Callable[[int], None],
    ) -> list[list[Attempt]]:
        """Play an episode for each seed. They move independently; ended(number) is told as each is done."""
        places = [(group, seed) for group, own in enumerate(seeds) for seed in own]

        async def one(number: int) -> tuple[Transcript, Ending | LostError]:
            task, transcript = (
                tasks[places[number][0]],
                Transcript(number, places[number][1], chat, self._config, sample, self._parse),
            )
            try:
                return transcript, await self._player.play(task, prompter.messages(task.prompt), transcript)
            except TemplateError as error:
                lost = LostError(
                    "episode", Failure(kind="refused", what=str(error)), 'Try episodes.tool_format = "prompted".'
                )
            except LostError as error:
                lost = error
            finally:
                ended(number)
            await self._report(lost, task, transcript)
            return transcript, lost

        played = iter(await each(range(len(places)), one, at_once=self._config.episodes.concurrency))
        return [_attempts(group, task, [next(played) for _ in seeds[group]]) for group, task in enumerate(tasks)]

    async def _parse(self, text: str, tools: list[Schema]) -> Parsed:
        """A text that defeats the parser is the model's doing, so it is told so."""
        for _ in range(2):
            async with self._parsers.lease("the parser") as child:
                errand, seconds = errands.Parse(text, tools), self._config.deadlines.tool
                if isinstance(answer := await pool.ask(child, errand, what=errand.name, seconds=seconds), Parsed):
                    return answer
        return Parsed(text, error="The tool call could not be read.")

    async def _report(self, lost: LostError, task: Task, transcript: Transcript) -> None:
        failure, score = lost.failure, self._config.recovery.failed_score
        given = {"call": lost.given, "columns": task.columns, "messages": transcript.conversation or task.prompt}
        incident = Incident(
            kind=f"{lost.who}-{failure.kind}",
            summary=f"The {lost.who} {shorten(failure.what, 400).rstrip('.')}, in an episode on row {task.row}.",
            action="That episode was left out." if score is None else "That episode was given recovery.failed_score.",
            advice=lost.advice,
            evidence={**failure.evidence, "Input": json.dumps(given, indent=1, ensure_ascii=False, default=str)},
        )
        await self._reporter.loss(incident)


def _attempts(group: int, task: Task, played: list[tuple[Transcript, Ending | LostError]]) -> list[Attempt]:
    """The group's prompt is whatever the first turns of all its episodes had in common."""
    firsts = [transcript.turns[0].context for transcript, _ in played if transcript.turns] or [task.prompt_ids.tolist()]
    prompt = firsts[0][: min(common_length(firsts[0], first) for first in firsts)]
    task = replace(task, prompt_ids=np.array(prompt, np.int32))
    return [
        Attempt(
            group=group,
            task=task,
            reply=transcript.reply(prompt),
            text=transcript.turns[-1].message["content"] if transcript.turns else "",
            history=transcript.conversation,
            own_reward=ending.reward if isinstance(ending, Ending) else None,
            environment=ending.environment if isinstance(ending, Ending) else None,
            lost=replace(ending.failure, what=str(ending)) if isinstance(ending, LostError) else None,
        )
        for transcript, ending in played
    ]
