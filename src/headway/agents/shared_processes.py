"""Run many episodes of an async agent in each process: `episodes.per_process` above 1.

A process that is blocked or crashes takes all its episodes with it. They are played again, and a suspect by itself.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from headway.agents.agent_calls import AdvanceAgents, Answer, RunAgent, episode_in
from headway.config.config import Config
from headway.events import Incident
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import follow, in_background
from headway.types import Failure
from headway.workers.pool import Pool


class PlayAgainError(Exception):
    """An episode was lost with a shared process, and is to be played from its start."""

    def __init__(self, *, alone: bool) -> None:
        super().__init__()
        self.alone = alone


@dataclass(slots=True)
class _Episode:
    call: RunAgent
    start_clock: Callable[[], None]
    is_overdue: Callable[[], bool]
    answer: asyncio.Future[Answer] = field(default_factory=lambda: asyncio.get_running_loop().create_future())


class SharedProcesses:
    """Gives each episode to a process that has room. A process is held only while it has episodes."""

    def __init__(self, config: Config, workers: Pool, reporter: Reporter) -> None:
        self._room = config.episodes.per_process
        self._blocked_seconds = config.deadlines.tool
        self._workers = workers
        self._reporter = reporter
        self._processes: dict[asyncio.Task[None], dict[int, _Episode]] = {}

    async def play(
        self, number: int, call: RunAgent, start_clock: Callable[[], None], is_overdue: Callable[[], bool]
    ) -> Answer:
        """Return what the agent gave. Raises PlayAgainError."""
        episodes = next((own for own in self._processes.values() if 0 < len(own) < self._room), None)
        if episodes is None:
            episodes = {}
            task = in_background(self._serve(episodes))
            self._processes[task] = episodes
            task.add_done_callback(self._processes.pop)
        episode = episodes[number] = _Episode(call, start_clock, is_overdue)
        return await follow(episode.answer, what="an episode", whom="a shared process")

    def close(self) -> None:
        for task in list(self._processes):
            task.cancel()

    async def _serve(self, episodes: dict[int, _Episode]) -> None:
        try:
            async with self._workers.lease("the agent") as child:
                started: set[int] = set()
                while episodes:
                    new = {number: each.call for number, each in episodes.items() if number not in started}
                    late = [n for n in started if episodes[n].is_overdue() or episodes[n].answer.cancelled()]
                    for number in new:
                        episodes[number].start_clock()
                    started |= new.keys()
                    what = f"{len(started)} episodes of the agent"
                    call = AdvanceAgents(new, late)
                    answers = await self._workers.ask(child, call, what=what, seconds=self._blocked_seconds)
                    if isinstance(answers, Failure):
                        await child.close()  # in case it still has the episodes
                        await self._lose(episodes, started, answers)
                        return
                    started -= answers.keys()
                    for number, answer in answers.items():
                        if not (future := episodes.pop(number).answer).done():
                            future.set_result(answer)
        except Exception as error:
            _end_all(episodes, dict.fromkeys(episodes, error))

    async def _lose(self, episodes: dict[int, _Episode], started: set[int], failure: Failure) -> None:
        culprit = episode_in(failure.evidence)
        suspects = started if culprit is None else {culprit}
        alone = "Each" if culprit is None else "The one whose code was running"
        incident = Incident(
            kind="shared-process-lost",
            summary=f"A process with {len(started)} episodes of the agent {failure.what.rstrip('.')}.",
            action=f"They are played again from their start. {alone} gets a process to itself.",
            advice="Await whatever takes time, or hand it to asyncio.to_thread. Or else set episodes.per_process = 1.",
            evidence=failure.evidence,
        )
        await self._reporter.incident(incident)
        _end_all(episodes, {number: PlayAgainError(alone=number in suspects) for number in episodes})


def _end_all(episodes: dict[int, _Episode], errors: Mapping[int, Exception]) -> None:
    while episodes:
        number, episode = episodes.popitem()
        if not episode.answer.done():
            episode.answer.set_exception(errors[number])
