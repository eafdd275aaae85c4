"""How an episode with turns ends."""

from __future__ import annotations

from dataclasses import dataclass

from headway.types import Failure
from headway.utils.pickled_value import PickledValue
from headway.workers.calls import Value


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    """What an episode that ran to its end leaves for scoring, besides its transcript."""

    reward: float | None = None  # the agent's or the environment's own
    environment: PickledValue | None = None  # a snapshot, if a reward takes `environments`
    bad_reply: str | None = None  # how the agent failed on what the model wrote


class EpisodeFailedError(Exception):
    """The episode failed through no fault of the model's, and is to be left out."""

    def __init__(self, who: str, failure: Failure, advice: str, given: object = None) -> None:
        """`who` names what failed, and completes "The ...". `given` is what it was called with."""
        super().__init__(failure.describe(who))
        self.who = who
        self.failure = failure
        self.advice = failure.advice or advice
        self.given = given


def own_reward(who: str, value: Value) -> float | None:
    """Return the reward that an agent or an environment gave. Raises EpisodeFailedError if it is not usable."""
    if isinstance(value, Failure):
        raise EpisodeFailedError(who, value, "Return a finite number, or None to leave the scoring to other rewards.")
    assert not isinstance(value, list)
    return value
