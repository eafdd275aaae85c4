"""The user's own agent, run in a process of its own for each episode under way."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from headway.agents import worker_calls
from headway.agents.endpoint import Endpoint
from headway.agents.outcome import EpisodeFailedError, EpisodeResult, own_reward
from headway.agents.transcript import CompletedTurn, Transcript
from headway.config.tables import Deadlines
from headway.errors import InputError
from headway.runtime.waiting import now
from headway.types import Failure, Message, Task
from headway.workers import outages
from headway.workers.calls import Signature, Value
from headway.workers.outages import Outages
from headway.workers.pool import Pool

_ARGUMENTS = ("task", "base_url", "api_key", "model")
_ADVICE = "The stack shows where it stood. Handle what the model may say; if it is only slow, raise deadlines.episode."


class OwnAgent:
    """Plays episodes by calling the user's agent function, which reaches the policy through the `Endpoint`."""

    def __init__(
        self, deadlines: Deadlines, workers: Pool, endpoint: Endpoint, signature: Signature, waits: Outages
    ) -> None:
        self._outages = waits
        self._seconds = deadlines.episode
        self._workers = workers
        self._endpoint = endpoint
        needs_other_arguments = bool(set(signature.required) - set(_ARGUMENTS))
        can_connect = {"base_url", "api_key"} <= set(signature.accepted or _ARGUMENTS)
        if needs_other_arguments or not can_connect:
            raise InputError("An agent is called by keyword. Write it as `def run(task, base_url, api_key)`.")

    async def play(self, task: Task, messages: list[Message], transcript: Transcript) -> EpisodeResult:
        """Run the agent on one task, within `deadlines.episode`. Raises EpisodeFailedError."""
        await self._outages.ready(worker_calls.AGENT)
        async with self._workers.lease("the agent") as child:
            seconds_left = self._seconds
            running_since = now()
            open_requests = 0
            ended = False

            async def speak(*arguments: Any, **options: Any) -> CompletedTurn:
                """Sample a turn. The episode's clock stands still while the sampler has any of its requests."""
                nonlocal seconds_left, running_since, open_requests
                if not open_requests:
                    seconds_left -= now() - running_since
                open_requests += 1
                child.allow(math.inf)
                try:
                    return await transcript.speak(*arguments, **options)
                finally:
                    running_since = now()
                    open_requests -= 1
                    if not open_requests and not ended:
                        child.allow(max(seconds_left, 0.01))

            with self._endpoint.admitting(speak, transcript.pictures) as endpoint:
                call = worker_calls.RunAgent({**task.columns, "prompt": task.prompt}, endpoint)
                what = f"the agent on row {task.row}"
                try:
                    answer = await self._workers.ask(child, call, what=what, seconds=seconds_left)
                finally:
                    ended = True
            if isinstance(answer, Failure) and answer.address:  # its episode is lost, but the next ones need not be
                probe = functools.partial(outages.try_connecting, self._workers, child, answer)
                await self._outages.recover(worker_calls.AGENT, probe)
        return self._result(answer, transcript)

    def _result(self, answer: Value, transcript: Transcript) -> EpisodeResult:
        """Turn the worker's answer into the episode's result. Raises EpisodeFailedError."""
        if isinstance(answer, Failure) and answer.kind == "raised" and transcript.cut_off:
            return EpisodeResult()  # it only passed on our refusal of another turn
        if isinstance(answer, Failure) and answer.kind not in ("malformed", "not-finite"):
            if answer.kind == "overdue":
                answer = replace(answer, what=f"did not finish in {self._seconds:.1f} s outside the sampler")
            raise EpisodeFailedError("agent", answer, _ADVICE)
        if not transcript.turns:
            failure = Failure(kind="silent", what="made no request to the model")
            raise EpisodeFailedError(
                "agent", failure, "Make its client with the base_url and api_key that it is given."
            )
        return EpisodeResult(own_reward("agent", answer))
