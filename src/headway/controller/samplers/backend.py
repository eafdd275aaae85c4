"""What the controller needs of a sampler."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

from headway.config.tables import Sampling
from headway.protocol import GenerationRequest
from headway.types import Completion


class RequestQueue(Protocol):
    """Takes requests at any time, and gives each its completion as soon as that ends. Its tokens know their version."""

    @property
    def under_way(self) -> int:
        """The number of requests that have no completion yet."""

    def submit(self, requests: Sequence[GenerationRequest]) -> list[asyncio.Future[Completion]]:
        """Queue completions without turns."""

    async def take(self, turn: GenerationRequest) -> Completion:
        """Queue one turn of an episode, and return it once it has been sampled."""

    def end(self, episode: int) -> None:
        """Note that an episode will have no more turns."""

    async def serve(self, until: asyncio.Future[Any], what: str) -> None:
        """Sample until the future is done. `what` names the work in `status` and in errors."""

    async def suspend(self) -> None:
        """Leave the learners free. What is unfinished goes on later, under whatever weights there are then."""

    def close(self) -> None:
        """Drop what is unfinished."""


class InferenceBackend(Protocol):
    """Samples completions from the policy's weights. Every wait must have a deadline.

    The calls come in this order: `publish`, `begin`, a queue's `serve`, and `rest`.
    """

    in_learners: bool
    """Whether the learners sample. Then nothing is sampled outside `serve`, and a batch always gives the same bits."""

    async def publish(self, version: int) -> None:
        """Make the learners' weights the next to be sampled from. `version` is how many steps they have finished."""

    async def begin(self) -> int:
        """Switch to the newest weights, also for the requests under way, and return their version."""

    def queue(self, *, greedy: bool = False, sampling: Sampling | None = None, one_batch: bool = False) -> RequestQueue:
        """Return a new queue. With `one_batch`, it is given all its requests in a single `submit`.

        `sampling`, if given, takes the place of the run's own. Such completions are never learned from.
        """

    async def rest(self) -> None:
        """Give the devices back to the learners."""
