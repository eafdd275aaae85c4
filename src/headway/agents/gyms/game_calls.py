"""The calls to the user's own game. Each one's `run` method is executed in the game's worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from headway.agents.worker_calls import observed, unwrapped
from headway.content import Content
from headway.data.pictures import Urls
from headway.errors import InputError
from headway.runtime import waiting
from headway.types import Failure
from headway.utils.text import shorten
from headway.workers.calls import Functions, WorkerCall
from headway.workers.signatures import accepted_by, signature_of
from headway.workers.values import value_of

GYM = "gym"
_SHAPE = "Have step return (observation, reward, done), or Gym's four values or Gymnasium's five. done is a bool."
_playing: list[Any] = []  # in a worker: the game under way


class Step(NamedTuple):
    """A game's answer to one reply."""

    observation: Content
    reward: float
    done: bool


class CheckGame(WorkerCall):
    """Make a game, to see that it has `reset` and `step`."""

    name = "the gym"

    def run(self, functions: Functions) -> None:
        game = functions[GYM].call()
        _playing.append(game)
        if lacking := next((name for name in ("reset", "step") if not callable(getattr(game, name, None))), None):
            raise InputError(f"makes a {type(game).__name__}, which has no {lacking} method. Add one")
        _close()


@dataclass(frozen=True)
class ResetGame(WorkerCall):
    """Make a game for a row, and return its first observation."""

    row: Mapping[str, Any]
    pictures: Urls | None
    name = "the gym's reset"

    @property
    def given(self) -> object:
        return self.row

    def run(self, functions: Functions) -> Content | Failure:
        _close()  # that of an episode which failed
        game = functions[GYM].call()
        _playing.append(game)
        if lacking := [name for name in signature_of(game.reset).required if name not in self.row]:
            advice = f"Rename that parameter of reset, or add the column. The row has: {', '.join(self.row)}."
            return Failure(kind="raised", what=f"needs the column {lacking[0]}, which the row lacks", advice=advice)
        first = waiting.settle(game.reset(**accepted_by(game.reset, unwrapped(self.row))))
        if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping):  # Gymnasium's info
            first = first[0]
        return observed("" if first is None else first, self.pictures)


@dataclass(frozen=True)
class StepGame(WorkerCall):
    """Give the game a reply, and return its Step."""

    reply: str
    pictures: Urls | None
    name = "the gym's step"

    @property
    def given(self) -> object:
        return self.reply

    def run(self, functions: Functions) -> Step | Failure:
        result = waiting.settle(_playing[0].step(self.reply))
        if not isinstance(result, tuple | list) or len(result) not in (3, 4, 5) or not _is_flag(result[2]):
            what = f"returned {shorten(repr(result), 80)}, which is no (observation, reward, done)"
            return Failure(kind="malformed", what=what, advice=_SHAPE)
        observation, given, done, *more = result
        truncated = len(more) == 2 and more[0]
        reward = value_of(given)
        if isinstance(reward, Failure):
            return reward
        assert not isinstance(reward, list)
        shown = observed("" if observation is None else observation, self.pictures)
        return Step(shown, reward or 0.0, bool(done or truncated))


class CloseGame(WorkerCall):
    """Close the game, if it has a `close` method."""

    name = "the gym's close"

    def run(self, functions: Functions) -> None:
        _close()


def _is_flag(done: Any) -> bool:
    """Anything else in the place of `done` is most likely the reward, or Gym's info."""
    value = done.item() if hasattr(done, "item") else done
    return isinstance(value, int) and value in (0, 1)


def _close() -> None:
    if _playing and callable(close := getattr(_playing.pop(), "close", None)):
        waiting.settle(close())
