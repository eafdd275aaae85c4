"""A group's way from its prompt to the disk. Each is sampled, scored and written without waiting for the others."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from headway.controller import identity, resuming
from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.rollouts.collector import PromptToSample, RolloutCollector
from headway.controller.samplers.backend import RequestQueue
from headway.controller.teachers.teacher import Teacher
from headway.controller.user_code import UserCode
from headway.rewards.cohort import Cohort
from headway.runtime.waiting import Slots, follow, in_background, results_of
from headway.store import journal_columns
from headway.types import Group, Rollout, ScoredGroup
from headway.utils.progress import tick

_WRITING_THREADS = 2


class Wave(NamedTuple):
    """Groups that were begun together."""

    sampled: list[asyncio.Task[list[Rollout]]]  # of those that are being sampled
    scoring: list[asyncio.Task[list[ScoredGroup]]]
    scored: list[asyncio.Future[ScoredGroup]]  # one for each prompt

    @property
    def futures(self) -> list[asyncio.Future[Any]]:
        return [*self.sampled, *self.scoring, *self.scored]

    async def until_sampled(self, what: str) -> None:
        """Return once every group has been sampled, or anything has failed."""
        ends = [in_background(_ended(futures, what)) for futures in (self.sampled, self.futures)]
        try:
            await follow(asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED), what=what, whom="the sampler")
        finally:
            for end in ends:
                end.cancel()

    def raise_if_failed(self) -> None:
        for future in self.futures:
            if future.done() and not future.cancelled():  # the failure may have cancelled others
                future.result()

    def cancel(self) -> None:
        for future in self.futures:
            future.cancel()


class GroupPipeline:
    """Begins groups. One that had ended before a restart is read back, so its tools and rewards do not run again."""

    def __init__(
        self,
        inputs: Inputs,
        records: RunRecords,
        collector: RolloutCollector,
        user_code: UserCode,
        teacher: Teacher | None,
    ) -> None:
        self._config = inputs.config
        self._records = records
        self._collector = collector
        self._user_code = user_code
        # Without lag a teacher grades a round's groups together, in full micro-batches.
        self._teacher = teacher if self._config.max_lag else None
        self._writers = Slots(_WRITING_THREADS)
        record = identity.record_of(inputs, user_code.code.fingerprint)
        self._run_key = [
            resuming.shaping_the_result(self._config),
            self._config.sampler_renormalises,
            record["code"],
            record["reward_models"],
            record["identity"] | {"eval.data": None},
        ]

    async def start(self, prompts: Sequence[PromptToSample], queue: RequestQueue, version: int, oldest: int) -> Wave:
        """Begin these groups under the weights of `version`. One from before a restart may be as old as `oldest`."""
        await self._user_code.code.warn_of_edits()
        kept = await self._records.on_disk(
            lambda: self._read(prompts, range(oldest, version + 1)), "the pending groups"
        )
        missing = [number for number in range(len(prompts)) if number not in kept]
        apart = self._user_code.rewards.scores_groups_apart
        if missing and not apart:
            kept, missing = {}, list(range(len(prompts)))

        # The last bits of a log-prob depend on the batch. So a run that is repeatable samples all of it again.
        exact = self._collector.sampler.in_learners and not (self._config.max_lag or self._config.multi_turn)
        to_sample = range(len(prompts)) if missing and exact else missing
        sampled = self._collector.start([prompts[number] for number in to_sample], queue, version)
        rollouts = dict(zip(to_sample, sampled, strict=True))

        scored: dict[int, asyncio.Future[ScoredGroup]] = {number: _done(group) for number, group in kept.items()}
        calls = [[number] for number in missing] if apart else [missing] if missing else []
        cohorts = self._user_code.rewards.cohorts(len(calls))
        scoring = [
            in_background(self._score([rollouts[number] for number in call], cohorts, version)) for call in calls
        ]
        for call, results in zip(calls, scoring, strict=True):
            for index, number in enumerate(call):
                scored[number] = in_background(self._finish(prompts[number], results, index, version + 1))
        return Wave(sampled, scoring, [scored[number] for number in range(len(prompts))])

    async def _score(
        self, sampled: list[asyncio.Task[list[Rollout]]], cohorts: list[Cohort], steps_done: int
    ) -> list[ScoredGroup]:
        """Score some groups in one go. That is a single one, unless a reward wants a whole step."""
        rollouts = await results_of(sampled, "a group", "the sampler")
        groups, logged = await self._collector.score(rollouts, steps_done=steps_done, cohorts=cohorts)
        return [ScoredGroup(group, {} if number else logged) for number, group in enumerate(groups)]

    async def _finish(
        self, prompt: PromptToSample, scoring: asyncio.Task[list[ScoredGroup]], index: int, step: int
    ) -> ScoredGroup:
        scored = (await follow(scoring, what=f"the scores of row {prompt.task.row}", whom="the rewards"))[index]
        if self._teacher:
            measured: dict[str, float] = {}
            (graded,) = await self._teacher.grade([scored.group], measured, step)
            scored = ScoredGroup(graded, {**scored.logged, **{name: [value] for name, value in measured.items()}})
        if _is_worth_keeping(scored.group):

            def write() -> None:
                self._records.pending.write(scored, step, self._key(prompt), rest=prompt.screened)

            async with self._writers.held():
                await self._records.write(write, f"the write of the group of row {prompt.task.row}")
        return scored

    def _read(self, prompts: Sequence[PromptToSample], versions: range) -> dict[int, ScoredGroup]:
        pending = self._records.pending
        places = pending.places()
        kept = {}
        for number, prompt in enumerate(prompts):
            if prompt.task.place in places:
                tick()
                scored = pending.read(prompt.task.place, self._key(prompt), rest=prompt.screened)
                if scored and scored.group.version in versions:
                    kept[number] = scored
        return kept

    def _key(self, prompt: PromptToSample) -> str:
        """Return a hash of the settings, code and row. A group is used again only if none of them has changed."""
        task = prompt.task
        columns, _ = journal_columns.storable(task.columns, frozenset())
        parts = [self._run_key, task.row, task.prompt_ids.tolist(), columns, len(prompt.seeds)]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def joined(first: ScoredGroup, rest: ScoredGroup) -> ScoredGroup:
    """Return a screened prompt's two parts as one group."""
    logged = {name: [*first.logged.get(name, ()), *rest.logged.get(name, ())] for name in (*first.logged, *rest.logged)}
    return ScoredGroup(Group.joined([first.group, rest.group]), logged)


def _is_worth_keeping(group: Group) -> bool:
    """A failure may be over by the time of the restart. Beside good episodes, one that is the reply's own is kept."""
    return group.failed < len(group.scores) and not any(score.remote for score in group.scores)


async def _ended(futures: Sequence[asyncio.Future[Any]], what: str) -> None:
    """Return once all are done, or one has failed."""
    if futures:
        await follow(asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION), what=what, whom="the sampler")


def _done(scored: ScoredGroup) -> asyncio.Future[ScoredGroup]:
    future: asyncio.Future[ScoredGroup] = asyncio.get_running_loop().create_future()
    future.set_result(scored)
    return future
