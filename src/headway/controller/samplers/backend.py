"""What the controller needs of a sampler."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from headway.agents.transcript import TurnSampler
from headway.config.tables import Sampling
from headway.protocol import GenerationRequest
from headway.types import Completion

T = TypeVar("T")

PlayEpisodes = Callable[[TurnSampler, Callable[[int], None]], Coroutine[Any, Any, T]]
"""Play some episodes, given a function that samples a turn and one to call with each episode that ends."""


class InferenceBackend(Protocol):
    """Samples completions from the policy's weights.

    The calls come in this order: `publish`, `begin`, `generate` or `episodes`, and `rest`. `what` names the work in
    `status` and in errors. Every wait must have a deadline.

    `sampling`, if given, takes the place of the run's own. Such completions are never learned from.
    """

    async def publish(self, version: int) -> None:
        """Make the learners' weights the next to be sampled from. `version` is how many steps they have finished."""

    async def begin(self) -> int:
        """Get ready to sample from the newest weights, and return their version."""

    async def generate(
        self, requests: list[GenerationRequest], what: str, *, greedy: bool, sampling: Sampling | None = None
    ) -> list[Completion]:
        """Return a completion for each request, in order."""

    async def episodes(self, play: PlayEpisodes[T], what: str, *, greedy: bool, sampling: Sampling | None = None) -> T:
        """Sample turns as `play` asks for them, and return its result."""

    async def rest(self) -> None:
        """Give the devices back to the learners."""
