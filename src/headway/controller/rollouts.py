"""Sample completions for some prompts, and score them."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from headway.config.tables import Sampling
from headway.controller.inputs import Inputs
from headway.controller.samplers.backend import InferenceBackend
from headway.controller.user_code import UserCode
from headway.protocol import GenerationRequest
from headway.rewards.calls import TrainerState
from headway.runtime.waiting import offload
from headway.types import Completion, Group, Rollout, Task, VersionSpan

logger = logging.getLogger(__name__)


class PromptToSample(NamedTuple):
    """A prompt, and a seed for each completion wanted."""

    task: Task
    seeds: list[int]


class RolloutCollector:
    """The two halves of a rollout. Each adds its seconds, and what the rewards log, to the dict `measured`."""

    def __init__(self, inputs: Inputs, sampler: InferenceBackend, user_code: UserCode) -> None:
        self.sampler = sampler
        self._inputs = inputs
        self._config = inputs.config
        self._user_code = user_code

    async def sample(
        self,
        prompts: Sequence[PromptToSample],
        measured: dict[str, float],
        *,
        what: str,
        greedy: bool = False,
        sampling: Sampling | None = None,
    ) -> list[list[Rollout]]:
        """Return each prompt's rollouts. `what` names them in `status` and in errors.

        An evaluation that is not greedy gives its own `sampling`.
        """
        began = time.monotonic()
        version = await self.sampler.begin()
        logger.debug("sample: %s, for %d prompts, from the weights of step %d", what, len(prompts), version)
        if self._config.multi_turn:
            groups = await self._play_episodes(prompts, what, greedy, sampling)
        else:
            groups = await self._complete(prompts, what, greedy, sampling)
        await self.sampler.rest()

        def finished() -> list[list[Rollout]]:
            return [[self._with_texts(_with_version(rollout, version)) for rollout in group] for group in groups]

        stall = self._config.deadlines.stall
        groups = await offload(finished, what="the replies' text", whom="the tokenizer", seconds=stall)
        _add(measured, {"sample_seconds": time.monotonic() - began})
        return groups

    async def score(
        self,
        rollouts: list[list[Rollout]],
        measured: dict[str, float],
        *,
        steps_done: int,
        held_out: bool = False,
        rivals: list[Group] | None = None,
    ) -> list[Group]:
        """Return the scored groups. `rivals` are for the judge; see `RewardManager.score`."""
        began = time.monotonic()
        epoch = self._inputs.epoch_after(steps_done)
        state = TrainerState(global_step=steps_done, max_steps=self._inputs.steps, epoch=epoch, evaluating=held_out)
        await self._user_code.code.warn_of_edits()
        groups, logged = await self._user_code.rewards.score(rollouts, state, rivals)
        failed, tied = sum(group.failed for group in groups), sum(group.tied for group in groups)
        logger.debug("score: %d groups, of which %d are tied; %d episodes failed", len(groups), tied, failed)
        _add(measured, {"score_seconds": time.monotonic() - began} | logged)
        return groups

    async def _complete(
        self, prompts: Sequence[PromptToSample], what: str, greedy: bool, sampling: Sampling | None
    ) -> list[list[Rollout]]:
        settings = sampling or self._config.sampling
        request = functools.partial(GenerationRequest, max_new_tokens=settings.max_new_tokens, stop=settings.stop)
        requests = [
            request(prompt_ids=task.prompt_ids, prompt_pictures=task.pictures, seed=seed)
            for task, seeds in prompts
            for seed in seeds
        ]
        completions = iter(await self.sampler.generate(requests, what, greedy=greedy, sampling=sampling))
        groups = []
        for number, (task, seeds) in enumerate(prompts):
            own: list[Completion] = list(itertools.islice(completions, len(seeds)))
            groups.append([Rollout(group=number, task=task, completion=completion, text="") for completion in own])
        return groups

    async def _play_episodes(
        self, prompts: Sequence[PromptToSample], what: str, greedy: bool, sampling: Sampling | None
    ) -> list[list[Rollout]]:
        runner, chat = self._user_code.episodes, self._inputs.chat
        assert runner and chat
        tasks, seeds = [prompt.task for prompt in prompts], [prompt.seeds for prompt in prompts]
        play = functools.partial(runner.play, tasks, seeds, chat)
        return await self.sampler.episodes(play, what, greedy=greedy, sampling=sampling)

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


def _with_version(rollout: Rollout, version: int) -> Rollout:
    """Note that one version of the weights sampled all of a rollout."""
    completion = replace(rollout.completion, versions=(VersionSpan(0, version),))
    return replace(rollout, version=version, completion=completion)


def _add(measured: dict[str, float], new: dict[str, float]) -> None:
    """A step that samples several times adds up its seconds and counts, and keeps the last of the logged means."""
    for name, value in new.items():
        if name.startswith("logged/"):
            measured[name] = value
        else:
            measured[name] = measured.get(name, 0) + value
