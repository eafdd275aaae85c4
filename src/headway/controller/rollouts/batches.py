"""One step's batch while it is being filled: the prompts drawn for it, and the groups that it has so far."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from headway.algorithms import registry, schedule
from headway.controller import metrics
from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.rollouts.collector import PromptToSample
from headway.controller.rollouts.curriculum import Curriculum
from headway.controller.state import TrainingState
from headway.controller.streams.loader import RanDryError
from headway.controller.user_code import UserCode
from headway.data import loader
from headway.errors import GaveUpError
from headway.events import Incident
from headway.runtime.reporter import Reporter
from headway.types import DataCursor, Group, Logged, RolloutBatch, ScoredGroup, StepMetadata

logger = logging.getLogger(__name__)


class BatchBuilder:
    """Draws the prompts of the step after `state`, takes its scored groups, and makes its batch of them."""

    def __init__(
        self, state: TrainingState, inputs: Inputs, records: RunRecords, user_code: UserCode, reporter: Reporter
    ) -> None:
        cursor = state.cursor
        if not user_code.code.matches(cursor.code):  # prompts that failed under other code get another chance
            cursor = replace(cursor, strikes={})
        self._cursor = replace(cursor, code=user_code.code.fingerprint)
        self._began_at = cursor.drawn
        self.step = state.step + 1
        self._inputs = inputs
        self._config = inputs.config
        self._records = records
        self._rewards = user_code.rewards
        self._reporter = reporter
        self._curriculum = Curriculum(self._config, state.pass_rates, self.step)
        self._groups: list[Group] = []
        self._logged: list[Logged] = []
        self.measured: dict[str, float] = defaultdict(float)  # seconds

    @property
    def drawn(self) -> int:
        """The place of the last row that has been drawn."""
        return self._cursor.drawn

    @property
    def kept(self) -> int:
        """The number of groups that will be learned from."""
        return sum(group.used for group in self._groups)

    @property
    def rounds_dropped(self) -> int:
        """How many whole steps' worth of replies will not be learned from."""
        dropped = sum(len(group.scores) for group in self._groups if not group.used)
        return dropped // (self._config.prompts_per_step * self._config.group_size)

    def draw_after(self, place: int) -> None:
        """Note that the rows up to this place have been drawn for earlier steps."""
        self._cursor = replace(self._cursor, drawn=max(place, self.drawn))

    async def draw(self, groups: int, *, allow_for_screening: bool = False) -> list[PromptToSample]:
        """Return so many prompts. Or else as many as are likely to give so many groups, within a step's replies.

        Raises RanDryError, and GaveUpError if no row can be used.
        """
        config = self._config
        most_replies = config.prompts_per_step * config.group_size
        prompts: list[PromptToSample] = []
        expected, replies = 0.0, 0
        cursor = self._cursor  # which moves only once all the rows are there
        while expected < groups and replies < most_replies:
            count = max(1, min(math.floor(groups - expected), (most_replies - replies) // config.group_size))
            drawn, cursor = await self._inputs.loader.draw_for_step(
                cursor, count, config.deadlines.stall, keep_from=self._began_at
            )
            for place, task in drawn:
                if place not in cursor.ahead and (choice := self._curriculum.choose(task)):
                    prompts.append(choice.prompt)
                    expected += choice.chance if allow_for_screening else 1
                    replies += len(choice.prompt.seeds)
        self._cursor = cursor
        logger.debug("step %d: drew the rows %s", self.step, [prompt.task.row for prompt in prompts])
        await self._report_skipped_rows()
        return prompts

    def keeps(self, group: Group) -> bool:
        """Return whether a group would be learned from. One that was only screened is not."""
        screened_out = bool(self._config.screening_replies) and len(group.scores) < self._config.group_size
        return not screened_out and registry.keeps_group(group, self._config.algorithm)

    def add(self, scored: ScoredGroup) -> None:
        """Take a group. One that is dropped stays in the journal, marked as not used."""
        self._groups.append(replace(scored.group, used=self.keeps(scored.group)))
        self._logged.append(scored.logged)

    async def finish(self, unfinished: Collection[int] = ()) -> RolloutBatch:
        """Return the batch. `unfinished` are the places of the prompts that have been drawn and are in no step yet."""
        config, step, steps = self._config, self.step, self._inputs.steps
        groups = sorted(self._groups, key=lambda group: group.task.place or 0)
        cursor = await self._count_failures(groups)
        drawn = min(unfinished) - 1 if unfinished else cursor.drawn
        done = [*cursor.ahead, *(group.task.place or 0 for group in groups)]
        metadata = StepMetadata(
            step=step,
            lr=schedule.policy_lr(config.optimizer, step, steps),
            critic_lr=schedule.critic_lr(config.critic, config.optimizer, step, steps),
            max_new_tokens=config.sampling.max_new_tokens,
            position=replace(cursor, drawn=drawn, ahead=sorted(place for place in done if place > drawn)),
            metrics=dict(self.measured) | metrics.of_logged(self._logged) | self._curriculum.metrics(groups),
            renormalised=config.sampler_renormalises,
            importance_band=config.algorithm.importance_band if config.max_lag else None,
            skipped=self._curriculum.listed,
        )
        return RolloutBatch(metadata, groups)

    async def require_hope(self, rounds: int) -> None:
        """Raise GaveUpError for a step that has found nothing to learn from in so many rounds.

        Unless groups failed or the algorithm dropped them, they were screened out. Such a step goes without an update,
        as it would if its groups had been sampled whole.
        """
        groups, step = self._groups, self.step
        failed = sum(group.failed for group in groups)
        total = sum(len(group.scores) for group in groups)
        if failed <= total / 2 and self._config.screening_replies and not self._config.algorithm.resample:
            return
        await self._records.drop_pending()  # or else a resume would give up again without trying
        if failed > total / 2:
            raise await self._rewards.give_up(f"{failed} of {total} episodes failed in {rounds} tries at step {step}")
        rewards = sorted({score.total for group in groups for score in group.scores if score.total is not None})
        incident = Incident(
            kind="gave-up-tied",
            summary=f"Dynamic sampling rejected 100% of {len(groups)} groups at step {step}: all were tied.",
            action=f"Gave up after {rounds} rounds.",
            advice="The task is too hard, is already solved, or the reward is constant. If it is too hard, warm "
            'the model up first, with algorithm = "sft". Otherwise use other prompts, a finer reward or a larger '
            "group_size; `headway export` gives the model so far.",
            evidence={"Rewards seen": str(rewards[:20]), "A reply": groups[-1].texts[0]},
        )
        raise await self._reporter.giving_up(incident)

    async def ran_dry(self, error: RanDryError) -> GaveUpError:
        """Return the error that ends the run, since this step cannot be filled."""
        return await self._reporter.giving_up(error.incident(self.step, self._began_at + len(self._cursor.ahead)))

    async def _report_skipped_rows(self) -> None:
        inputs = self._inputs
        for incident in inputs.loader.new_incidents():
            await self._reporter.incident(incident)
        if where := inputs.renderer.first_cropped:
            self._reporter.warn_once(
                "cropped",
                f"Truncating to {inputs.renderer.limit} tokens drops a picture from some prompts, such as {where}. "
                "Raise max_prompt_tokens, or give pictures fewer tokens with images.processor.",
            )
        for source in (inputs.loader, *inputs.held_out.loaders.values()):
            if source.first_skipped is not None:
                example = source.rows.where(source.first_skipped)
                self._reporter.warn_once(source.rows.name, inputs.renderer.skipping(example))

    async def _count_failures(self, groups: list[Group]) -> DataCursor:
        """Return the cursor after this step, and report each prompt that has now failed too often."""
        cursor = loader.strike(self._cursor, groups)
        for row, failures in cursor.strikes.items():
            if failures >= loader.STRIKES > self._cursor.strikes.get(row, 0):
                where = self._inputs.loader.rows.where(int(row))
                incident = Incident(
                    kind="prompt-set-aside",
                    summary=f"Scoring failed for {failures} replies in a row to {where}.",
                    action="That prompt is set aside until the reward code changes.",
                    advice="The reward's own incident has the stack and the input.",
                    step=self.step,
                )
                await self._reporter.incident(incident)
        return cursor
