"""Play an episode against a game: show the model an observation, give the game its reply, and repeat."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from headway import content
from headway.agents.gyms.game_calls import Step
from headway.agents.outcome import EpisodeFailedError, EpisodeResult
from headway.agents.tool_loop import shortened
from headway.agents.transcript import LimitError, Transcript
from headway.config.agents import Episodes
from headway.content import Content
from headway.data.pictures import Urls
from headway.types import Failure, Message, Task, answer_of


class Game(Protocol):
    """One episode of a game, which has been reset."""

    @property
    def opening(self) -> Content:
        """Its first observation."""

    async def step(self, reply: str) -> Step:
        """Raises EpisodeFailedError."""


class Games(Protocol):
    """Where a run's games come from."""

    def game(self, task: Task, pictures: Urls | None) -> AbstractAsyncContextManager[Game]:
        """Begin a game on this row, and close it afterwards. Raises EpisodeFailedError."""


class GymLoop:
    """Plays episodes against the run's `gym`. An episode's reward is the sum of its steps'."""

    def __init__(self, games: Games, limits: Episodes) -> None:
        self._games = games
        self._limit = limits.max_tool_chars

    async def play(self, task: Task, messages: list[Message], transcript: Transcript) -> EpisodeResult:
        """Raises EpisodeFailedError."""
        total = 0.0
        async with self._games.game(task, transcript.pictures) as game:
            messages = _with_opening(messages, transcript.escaped(shortened(game.opening, self._limit)))
            while True:
                try:
                    turn = await transcript.speak(messages, [])
                except LimitError as error:
                    if transcript.turns:
                        break
                    failure = Failure(kind="too-long", what=f"is too long with the game's first observation. {error}")
                    raise EpisodeFailedError("prompt", failure, "Raise that limit.") from None
                step = await game.step(answer_of(turn.message))
                total += step.reward
                if step.done:
                    break
                observation = transcript.escaped(shortened(step.observation, self._limit))
                messages = [*messages, turn.message, {"role": "user", "content": observation}]
        return EpisodeResult(total)


def _with_opening(messages: list[Message], opening: Content) -> list[Message]:
    """Add the first observation to the user's last message, or else as a message of its own."""
    last = messages[-1]
    if not opening:
        return messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": opening}]
    return [*messages[:-1], last | {"content": content.joined(last.get("content"), "\n\n", opening)}]
