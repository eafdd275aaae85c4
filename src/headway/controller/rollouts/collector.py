"""Sample completions for some prompts, and score them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from headway.config.tables import Sampling
from headway.controller.inputs import Inputs
from headway.controller.samplers.backend import InferenceBackend, RequestQueue
from headway.controller.user_code import UserCode
from headway.protocol import GenerationRequest
from headway.rewards.calls import TrainerState
from headway.rewards.cohort import Cohort
from headway.runtime.waiting import Slots, in_background, offload, results_of
from headway.types import Completion, Group, Logged, Rollout, Task, with_version

logger = logging.getLogger(__name__)


class PromptToSample(NamedTuple):
    """A prompt, and a seed for each completion wanted."""

    task: Task
    seeds: list[int]
    later_seeds: Sequence[int] = ()  # if it is being screened: those of the rest of its group
    screened: bool = False  # whether this is that rest


class RolloutCollector:
    """The two halves of a rollout, for training, evaluation and `check` alike."""

    def __init__(self, inputs: Inputs, sampler: InferenceBackend, user_code: UserCode) -> None:
        self.sampler = sampler
        self._inputs = inputs
        self._config = inputs.config
        self._user_code = user_code
        self._decoders = Slots(1)  # more threads would only take turns at the GIL, at a price

    def queue(self, *, greedy: bool = False, sampling: Sampling | None = None) -> RequestQueue:
        """Return a queue for one call of `start`."""
        return self.sampler.queue(greedy=greedy, sampling=sampling, one_batch=not self._config.multi_turn)

    async def sample(
        self, prompts: Sequence[PromptToSample], *, what: str, greedy: bool = False, sampling: Sampling | None = None
    ) -> list[list[Rollout]]:
        """Return each prompt's rollouts. `what` names them in `status` and in errors.

        An evaluation that is not greedy gives its own `sampling`.
        """
        await self._user_code.code.warn_of_edits()
        version = await self.sampler.begin()
        with contextlib.closing(self.queue(greedy=greedy, sampling=sampling)) as queue:
            sampled = in_background(results_of(self.start(prompts, queue, version, sampling), what, "the sampler"))
            try:
                await queue.serve(sampled, what)
            finally:
                sampled.cancel()
        groups = sampled.result()
        await self.sampler.rest()
        return groups

    def start(
        self, prompts: Sequence[PromptToSample], queue: RequestQueue, version: int, sampling: Sampling | None = None
    ) -> list[asyncio.Task[list[Rollout]]]:
        """Begin to sample, and return each prompt's rollouts to come. `version` is that of the sampler's weights."""
        logger.debug("sample: %d prompts, from the weights of step %d", len(prompts), version)
        if self._config.multi_turn:
            return [in_background(self._play(number, prompt, queue, version)) for number, prompt in enumerate(prompts)]
        settings = sampling or self._config.sampling
        request = functools.partial(GenerationRequest, max_new_tokens=settings.max_new_tokens, stop=settings.stop)
        requests = [
            request(prompt_ids=prompt.task.prompt_ids, prompt_pictures=prompt.task.pictures, seed=seed)
            for prompt in prompts
            for seed in prompt.seeds
        ]
        answers = iter(queue.submit(requests))
        return [
            in_background(
                self._complete(number, prompt.task, list(itertools.islice(answers, len(prompt.seeds))), version)
            )
            for number, prompt in enumerate(prompts)
        ]

    async def score(
        self,
        rollouts: list[list[Rollout]],
        *,
        steps_done: int,
        held_out: bool = False,
        rivals: list[Group] | None = None,
        cohorts: list[Cohort] | None = None,
    ) -> tuple[list[Group], Logged]:
        """Return the scored groups, and what the rewards logged. See `RewardManager.score`."""
        epoch = self._inputs.epoch_after(steps_done)
        state = TrainerState(global_step=steps_done, max_steps=self._inputs.steps, epoch=epoch, evaluating=held_out)
        groups, logged = await self._user_code.rewards.score(rollouts, state, rivals, cohorts)
        failed, tied = sum(group.failed for group in groups), sum(group.tied for group in groups)
        logger.debug("score: %d groups, of which %d are tied; %d episodes failed", len(groups), tied, failed)
        return groups, logged

    async def _complete(
        self, number: int, task: Task, answers: list[asyncio.Future[Completion]], version: int
    ) -> list[Rollout]:
        completions = await results_of(answers, f"the replies to row {task.row}", "the sampler")
        rollouts = [Rollout(group=number, task=task, completion=completion, text="") for completion in completions]
        return await self._decoded(rollouts, version)

    async def _play(self, number: int, prompt: PromptToSample, queue: RequestQueue, version: int) -> list[Rollout]:
        runner, chat = self._user_code.episodes, self._inputs.chat
        assert runner and chat
        return await self._decoded(
            await runner.play(number, prompt.task, prompt.seeds, chat, queue.take, queue.end), version
        )

    async def _decoded(self, rollouts: list[Rollout], version: int) -> list[Rollout]:
        def decode() -> list[Rollout]:
            return [self._with_texts(_with_oldest_version(rollout, version)) for rollout in rollouts]

        async with self._decoders.held():
            stall = self._config.deadlines.stall
            return await offload(decode, what="the replies' text", whom="the tokenizer", seconds=stall)

    def _with_texts(self, rollout: Rollout) -> Rollout:
        """Decode a rollout. An episode with turns has its text already: that of its last message."""
        renderer = self._inputs.renderer
        if not self._config.multi_turn:
            decoded = renderer.read(rollout.task, rollout.completion)
            completion = replace(rollout.completion, parts=decoded.parts)
            rollout = replace(rollout, completion=completion, text=decoded.text, tagged_text=decoded.tagged_text)
        if any(reward.raw for reward in self._config.rewards):
            rollout = replace(rollout, raw_text=renderer.raw_text(rollout.task, rollout.completion))
        return rollout


def _with_oldest_version(rollout: Rollout, begun_under: int) -> Rollout:
    """An episode that failed before its first turn has no tokens, and gets the version under which it was begun."""
    versions = rollout.completion.versions or with_version((), 0, begun_under)
    completion = replace(rollout.completion, versions=versions)
    return replace(rollout, version=min(span.version for span in versions), completion=completion)
