"""The user's own game, which has a worker to itself for each episode."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from headway.agents.gyms.game_calls import GYM, CheckGame, CloseGame, ResetGame, Step, StepGame
from headway.agents.gyms.loop import Game
from headway.agents.outcome import EpisodeFailedError
from headway.agents.time_left import TimeLeft
from headway.config.tables import Deadlines
from headway.content import Content
from headway.data.pictures import Urls
from headway.errors import InputError
from headway.runtime.process.supervised import Supervised
from headway.types import Failure, Task
from headway.workers.calls import WorkerCall
from headway.workers.outages import Outages
from headway.workers.pool import Pool

_ADVICE = (
    "The stack shows where it stood. Have it answer whatever the model may say; if it is slow, raise deadlines.tool."
)


class WorkerGames:
    """The Games that the user's factory makes, a new one for each episode."""

    def __init__(self, deadlines: Deadlines, workers: Pool, waits: Outages) -> None:
        self.deadlines = deadlines
        self.workers = workers
        self.outages = waits

    async def check(self) -> None:
        """Raise InputError unless the factory makes a game."""
        async with self.workers.lease("the gym") as child:
            answer = await self.workers.ask(child, CheckGame(), what="the gym", seconds=self.deadlines.startup)
        if isinstance(answer, Failure):
            raise InputError(f"The gym {answer.what.rstrip('.')}.")

    @contextlib.asynccontextmanager
    async def game(self, task: Task, pictures: Urls | None) -> AsyncIterator[Game]:
        await self.outages.ready(GYM)
        async with self.workers.lease("the gym") as child:
            game = _WorkerGame(self, child, pictures)
            game.opening = await game.ask(ResetGame({**task.columns, "prompt": task.prompt}, pictures))
            yield game
            await game.ask(CloseGame())


class _WorkerGame:
    def __init__(self, games: WorkerGames, child: Supervised, pictures: Urls | None) -> None:
        self._games = games
        self._child = child
        self._pictures = pictures
        self._time = TimeLeft(games.deadlines)
        self.opening: Content = ""

    async def step(self, reply: str) -> Step:
        step: Step = await self.ask(StepGame(reply, self._pictures))
        return step

    async def ask(self, call: WorkerCall) -> Any:
        games = self._games
        with self._time.for_a_call() as seconds:
            answer = await games.workers.ask(self._child, call, what=call.name, seconds=seconds)
        if not isinstance(answer, Failure):
            return answer
        await games.outages.after_a_loss(GYM, answer, games.workers, self._child)  # as of a simulated user's model
        raise EpisodeFailedError(GYM, answer, _ADVICE, call.given)
