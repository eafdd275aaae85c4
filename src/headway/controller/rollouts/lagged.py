"""Fill each step with the groups that end first, while the others carry over: `max_lag` above 0.

A group is due `max_lag` steps after the first that could learn from it, and that step waits for it. So a slow group is
late, but never lost. Staleness has its price, so only as many groups are under way as keep the sampler busy.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.rollouts import staleness
from headway.controller.rollouts.batches import BatchBuilder
from headway.controller.rollouts.collector import PromptToSample
from headway.controller.rollouts.curriculum import rest_of
from headway.controller.rollouts.pipeline import GroupPipeline, Wave, joined
from headway.controller.samplers.backend import InferenceBackend, RequestQueue
from headway.controller.state import TrainingState
from headway.controller.streams.loader import RanDryError
from headway.errors import GaveUpError
from headway.runtime.waiting import TICK, follow, in_background, now, pause
from headway.types import RolloutBatch, ScoredGroup

T = TypeVar("T")

_CALM_STEPS = 10  # in which the sampler was never short of work, after which a step's worth fewer groups are begun


@dataclass(slots=True, eq=False)
class _OpenGroup:
    """A group that has been begun, and is in no step yet."""

    prompt: PromptToSample
    scoring: asyncio.Future[ScoredGroup]
    version: int  # none of its tokens is from older weights
    screening: ScoredGroup | None = None  # its first part, if `scoring` gives the rest
    whole: ScoredGroup | None = None  # once it is ready for a step


class LaggedBatches:
    """A BatchSource that keeps up to `max_lag + 1` steps' worth of groups under way."""

    def __init__(
        self,
        inputs: Inputs,
        records: RunRecords,
        sampler: InferenceBackend,
        pipeline: GroupPipeline,
        new_builder: Callable[[TrainingState], BatchBuilder],
    ) -> None:
        self._config = inputs.config
        self._last_step = inputs.steps
        self._records = records
        self._sampler = sampler
        self._pipeline = pipeline
        self._new_builder = new_builder
        self._least_lead = 1 if sampler.in_learners else 2  # a server needs work while the learners learn
        self._most_rounds = (1 + self._config.algorithm.resample) * self._config.recovery.patience  # of a step
        self._reset()

    def _reset(self) -> None:
        self._queue: RequestQueue | None = None
        self._builder: BatchBuilder | None = None
        self._open: dict[int, _OpenGroup] = {}  # by place
        self._waves: list[Wave] = []
        self._drawn = 0  # the last place drawn
        self._lead = self._least_lead  # steps' worth of groups to have under way
        self._starved_at = 0  # the last step at which the sampler was short of work, or the lead was changed
        self._no_more_rows: RanDryError | GaveUpError | None = None
        self._news: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def begun(self) -> bool:
        return self._queue is not None

    async def next_batch(self, state: TrainingState) -> RolloutBatch:
        builder = await self._prepare(state)
        chosen = await self._while_sampling(self._fill(builder), f"the replies of step {builder.step}")
        for place in chosen:
            scored = self._open.pop(place).whole
            assert scored
            builder.add(scored)
        builder.measured["carried_over"] = sum(place < max(chosen, default=0) for place in self._open)
        if builder.step - self._starved_at >= _CALM_STEPS:
            self._lead = max(self._least_lead, self._lead - 1)
            self._starved_at = builder.step
        self._drawn = builder.drawn
        return await builder.finish(unfinished=self._open)

    async def work_ahead(self, state: TrainingState) -> None:
        if self.begun and not self._sampler.in_learners and state.step < self._last_step:
            await self._prepare(state)

    async def make_way(self) -> None:
        """Episodes that wait for the learners hold the slots that an evaluation's need. So they are played out."""
        sampled = [group for wave in self._waves for group in wave.sampled if not group.done()]
        if sampled and self._sampler.in_learners and self._config.multi_turn:
            what = "the episodes under way"
            await self._sampler.begin()
            await self._while_sampling(follow(asyncio.wait(sampled), what=what, whom="the sampler"), what)

    def cancel(self) -> None:
        for wave in self._waves:
            wave.cancel()
        if self._queue:
            self._queue.close()
        self._reset()

    async def _prepare(self, state: TrainingState) -> BatchBuilder:
        """Have the sampler use the weights of `state`, and begin the groups that they make room for."""
        await self._sampler.publish(state.step)
        await self._sampler.begin()
        if self._queue is None:
            self._queue = self._sampler.queue()
            self._starved_at = state.step
            if await self._records.on_disk(self._records.pending.places, "the pending groups"):
                self._lead = self._config.max_lag + 1  # so that they are all read back before they are too old
        if self._builder is None or self._builder.step != state.step + 1:
            self._builder = self._new_builder(state)
            self._builder.draw_after(self._drawn)
            self._builder.measured |= {"sample_seconds": 0.0, "score_seconds": 0.0}
        await self._begin_more(self._builder)
        return self._builder

    async def _while_sampling(self, work: Coroutine[Any, Any, T], what: str) -> T:
        assert self._queue
        task = in_background(work)
        try:
            await self._queue.serve(task, what)
        finally:
            task.cancel()
        result = task.result()
        await self._queue.suspend()
        return result

    async def _fill(self, builder: BatchBuilder) -> list[int]:
        """Return the places of the step's groups, once it may go ahead."""
        assert self._queue
        config = self._config
        half_a_step = config.prompts_per_step * config.group_size / 2
        busy_at = now()
        while True:
            self._news = asyncio.get_running_loop().create_future()
            await self._sort_finished(builder)
            busy = self._queue.under_way >= half_a_step
            chosen = await self._choose(builder)
            # Learners that sample do their new groups first, so that those can be scored during the update.
            if chosen is not None and not (busy and self._sampler.in_learners):
                return chosen
            if busy:
                busy_at = now()
            elif now() - busy_at >= TICK:
                self._lead = min(self._lead + 1, config.max_lag + 1)
                self._starved_at = builder.step
                busy_at = now()
            if chosen is None:  # or else new groups could keep the sampler busy for ever
                await self._begin_more(builder)

            stage = "sample_seconds" if self._queue.under_way else "score_seconds"
            began = time.monotonic()
            await pause(unless=self._news)
            builder.measured[stage] += time.monotonic() - began

    async def _sort_finished(self, builder: BatchBuilder) -> None:
        """Go on with the groups that passed their screening, and hand over those that are dropped. Raise any error."""
        for place, group in list(self._open.items()):
            if group.whole or not group.scoring.done():
                continue
            scored = group.scoring.result()
            if group.screening:
                scored = joined(group.screening, scored)
            if rest := rest_of(group.prompt, scored.group):
                (later,) = await self._start([rest], builder.step - 1, oldest=scored.group.version)
                self._open[place] = _OpenGroup(rest, later, group.version, screening=scored)
            elif builder.keeps(scored.group):
                group.whole = scored
            else:
                builder.add(scored)
                del self._open[place]

    async def _choose(self, builder: BatchBuilder) -> list[int] | None:
        """A step goes ahead with fewer groups once it has dropped as many as the rounds of `max_lag = 0` would have."""
        config = self._config
        size = config.prompts_per_step
        candidates = [
            staleness.Candidate(group.version + config.max_lag + 1, place, bool(group.whole))
            for place, group in self._open.items()
        ]
        rounds = builder.rounds_dropped
        least = size if rounds <= config.algorithm.resample else 1
        if rounds >= self._most_rounds and not candidates:
            await builder.require_hope(rounds)
            least = 0
        if self._no_more_rows and len(candidates) < least:
            error = self._no_more_rows
            raise await builder.ran_dry(error) if isinstance(error, RanDryError) else error
        chosen = staleness.choose(candidates, builder.step, size, least)
        return None if chosen is None else [candidate.place for candidate in chosen]

    async def _begin_more(self, builder: BatchBuilder) -> None:
        size, version = self._config.prompts_per_step, builder.step - 1
        lead = min(self._lead, self._last_step - version)
        if builder.rounds_dropped > self._config.algorithm.resample:
            # This step will go ahead with few groups or none, so the later ones must have room for all the others.
            lead = min(lead, self._config.max_lag)
        wanted = size * lead
        while len(self._open) < wanted and not self._no_more_rows and builder.rounds_dropped < self._most_rounds:
            try:
                prompts = await builder.draw(min(size, wanted - len(self._open)))
            except (RanDryError, GaveUpError) as error:  # the steps that have their groups can still be learned
                self._no_more_rows = error
                return
            futures = await self._start(prompts, version, oldest=version - self._config.max_lag)
            for prompt, scored in zip(prompts, futures, strict=True):
                oldest = scored.result().group.version if scored.done() else version
                self._open[prompt.task.place or 0] = _OpenGroup(prompt, scored, oldest)

    async def _start(
        self, prompts: list[PromptToSample], version: int, oldest: int
    ) -> list[asyncio.Future[ScoredGroup]]:
        assert self._queue
        wave = await self._pipeline.start(prompts, self._queue, version, oldest)
        self._waves = [each for each in self._waves if not all(future.done() for future in each.scored)]
        self._waves.append(wave)
        for future in wave.futures:
            future.add_done_callback(self._wake)
        return wave.scored

    def _wake(self, _: object) -> None:
        if not self._news.done():
            self._news.set_result(None)
