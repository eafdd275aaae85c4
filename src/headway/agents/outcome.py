"""How an episode with turns ends."""

from __future__ import annotations

from dataclasses import dataclass

from headway.utils.pickled_value import Sealed
from headway.workers.calls import Failure, Value


@dataclass(frozen=True, slots=True)
class Ending:
    reward: float | None = None  # the agent's or the environment's own
    environment: Sealed | None = None


class LostError(Exception):
    """The episode failed through no fault of the model's, and is to be left out."""

    def __init__(self, who: str, failure: Failure, advice: str, given: object = None) -> None:
        """who: completes "The ...". given: what it was called with."""
        super().__init__(failure.describe(who))
        self.who, self.failure, self.advice, self.given = who, failure, failure.advice or advice, given


def own_reward(who: str, value: Value) -> float | None:
    if isinstance(value, Failure):
        raise LostError(who, value, "Return a finite number, or None to leave the scoring to other rewards.")
    assert not isinstance(value, list)
    return value
