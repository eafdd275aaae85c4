"""Fill each step from the newest weights alone: `max_lag = 0`."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

from headway.controller import demonstrations
from headway.controller.inputs import Inputs
from headway.controller.rollouts.batches import BatchBuilder
from headway.controller.rollouts.collector import PromptToSample, RolloutCollector
from headway.controller.rollouts.curriculum import rest_of
from headway.controller.rollouts.pipeline import GroupPipeline, joined
from headway.controller.state import TrainingState
from headway.controller.streams.loader import RanDryError
from headway.controller.teachers.teacher import Teacher
from headway.runtime.waiting import in_background, offload, results_of
from headway.types import RolloutBatch, ScoredGroup


class OnPolicyBatches:
    """A BatchSource that samples a step in rounds. What a step holds does not depend on which group ends first."""

    begun = False

    def __init__(
        self,
        inputs: Inputs,
        collector: RolloutCollector,
        pipeline: GroupPipeline,
        new_builder: Callable[[TrainingState], BatchBuilder],
        teacher: Teacher | None,
    ) -> None:
        self._inputs = inputs
        self._config = inputs.config
        self._collector = collector
        self._pipeline = pipeline
        self._new_builder = new_builder
        self._teacher = teacher

    async def next_batch(self, state: TrainingState) -> RolloutBatch:
        """There is more than one round only if groups have to be replaced."""
        config = self._config
        await self._collector.sampler.publish(state.step)
        builder = self._new_builder(state)
        allowed_rounds = 1 + config.algorithm.resample
        rounds = 0
        while builder.kept < config.prompts_per_step and not (builder.kept and rounds >= allowed_rounds):
            if rounds >= allowed_rounds * config.recovery.patience:
                await builder.require_hope(rounds)
                break
            for scored in await self._round(builder, config.prompts_per_step - builder.kept):
                builder.add(scored)
            rounds += 1
        return await builder.finish()

    async def work_ahead(self, state: TrainingState) -> None:
        """Nothing is sampled before its step."""

    async def make_way(self) -> None:
        """Nothing is under way between steps."""

    def cancel(self) -> None:
        """Nothing is under way between steps."""

    async def _round(self, builder: BatchBuilder, wanted: int) -> list[ScoredGroup]:
        try:
            prompts = await builder.draw(wanted, allow_for_screening=True)
        except RanDryError as error:
            raise await builder.ran_dry(error) from None
        if self._config.algorithm.supervised:
            return await self._demonstrations(prompts, builder.step)
        groups = await self._screen_and_sample(builder, prompts, wanted)
        if not self._teacher:
            return groups
        graded = await self._teacher.grade([scored.group for scored in groups], builder.measured, builder.step)
        return [scored._replace(group=group) for scored, group in zip(groups, graded, strict=True)]

    async def _screen_and_sample(
        self, builder: BatchBuilder, prompts: list[PromptToSample], wanted: int
    ) -> list[ScoredGroup]:
        """Screen the doubtful prompts. Then sample the others, with the rest of as many screened groups as fit."""
        doubtful = [prompt for prompt in prompts if prompt.later_seeds]
        certain = [prompt for prompt in prompts if not prompt.later_seeds]
        screened = await self._sample_and_score(builder, doubtful)
        rests = {number: rest_of(doubtful[number], first.group) for number, first in enumerate(screened)}
        promising = [(number, rest) for number, rest in rests.items() if rest][: wanted - len(certain)]

        groups = await self._sample_and_score(builder, certain + [rest for _, rest in promising])
        for (number, _), scored in zip(promising, groups[len(certain) :], strict=True):
            screened[number] = joined(screened[number], scored)
        return groups[: len(certain)] + screened

    async def _sample_and_score(self, builder: BatchBuilder, prompts: list[PromptToSample]) -> list[ScoredGroup]:
        if not prompts:
            return []
        began = time.monotonic()
        sampler, what = self._collector.sampler, f"the replies of step {builder.step}"
        version = await sampler.begin()
        with contextlib.ExitStack() as stack:
            queue = stack.enter_context(contextlib.closing(self._collector.queue()))
            wave = await self._pipeline.start(prompts, queue, version, oldest=version)
            stack.callback(wave.cancel)
            await queue.serve(in_background(wave.until_sampled(what)), what)
            wave.raise_if_failed()
            await sampler.rest()
            rested = time.monotonic()
            groups = await results_of(wave.scored, f"the scores of step {builder.step}", "the rewards")
        builder.measured["sample_seconds"] += rested - began
        builder.measured["score_seconds"] += time.monotonic() - rested
        return groups

    async def _demonstrations(self, prompts: list[PromptToSample], step: int) -> list[ScoredGroup]:
        tasks = [prompt.task for prompt in prompts]
        read = functools.partial(demonstrations.as_groups, tasks, self._inputs.renderer, step - 1)
        seconds = self._config.deadlines.stall
        groups = await offload(read, what="the replies' text", whom="the tokenizer", seconds=seconds)
        return [ScoredGroup(group, {}) for group in groups]
