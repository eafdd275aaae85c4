"""Fill one step's batch with groups that can be learned from."""

from __future__ import annotations

import logging
from dataclasses import replace

from headway.algorithms import registry, schedule
from headway.controller.inputs import Inputs
from headway.controller.rollouts import PromptToSample
from headway.controller.user_code import UserCode
from headway.data import loader
from headway.errors import GaveUpError
from headway.events import Incident
from headway.runtime.reporter import Reporter
from headway.types import DataCursor, Group, RolloutBatch, StepMetadata

logger = logging.getLogger(__name__)


class BatchBuilder:
    """Draws a step's prompts, and more in place of the groups that the algorithm drops."""

    def __init__(self, step: int, cursor: DataCursor, inputs: Inputs, user_code: UserCode, reporter: Reporter) -> None:
        if not user_code.code.matches(cursor.code):  # prompts that failed under other code get another chance
            cursor = replace(cursor, strikes={})
        self._cursor = replace(cursor, code=user_code.code.fingerprint)
        self._step = step
        self._inputs = inputs
        self._config = inputs.config
        self._rewards = user_code.rewards
        self._reporter = reporter
        self._groups: list[Group] = []
        self._rounds = 0
        self.measured: dict[str, float] = {}  # by sampling and scoring

    async def next_prompts(self) -> list[PromptToSample]:
        """Return the prompts to sample next, or none if the step is done. Raises GaveUpError rather than go on."""
        config = self._config
        kept = sum(group.used for group in self._groups)
        allowed_rounds = 1 + config.algorithm.resample
        if kept >= config.prompts_per_step or (kept and self._rounds >= allowed_rounds):
            return []
        if self._rounds >= allowed_rounds * config.recovery.patience:
            raise await self._give_up()

        drawn, self._cursor = await self._inputs.loader.draw_for_step(
            self._step, self._cursor, config.prompts_per_step - kept, config.deadlines.stall
        )
        logger.debug("step %d: drew the rows %s", self._step, [task.row for _, task in drawn])
        await self._report_skipped_rows()
        return [PromptToSample(task, self._seeds(place)) for place, task in drawn]

    def add(self, groups: list[Group]) -> None:
        """Take the scored groups. Those that are dropped stay in the journal, marked as not used."""
        for group in groups:
            self._groups.append(replace(group, used=registry.keeps_group(group, self._config.algorithm)))
        self._rounds += 1

    async def finish(self) -> RolloutBatch:
        config, step, steps = self._config, self._step, self._inputs.steps
        metadata = StepMetadata(
            step=step,
            lr=schedule.policy_lr(config.optimizer, step, steps),
            critic_lr=schedule.critic_lr(config.critic, config.optimizer, step, steps),
            max_new_tokens=config.sampling.max_new_tokens,
            position=await self._count_failures(),
            metrics=self.measured,
            renormalised=config.sampler_renormalises,
        )
        return RolloutBatch(metadata, self._groups)

    def _seeds(self, place: int) -> list[int]:
        """Return the seeds of the prompt at this place in the run's order. They do not depend on who samples it."""
        return [loader.seed_of(self._config.seed, self._step, place, n) for n in range(self._config.group_size)]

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

    async def _count_failures(self) -> DataCursor:
        """Return the cursor after this step, and report each prompt that has now failed too often."""
        cursor = loader.strike(self._cursor, self._groups)
        for row, failures in cursor.strikes.items():
            if failures >= loader.STRIKES > self._cursor.strikes.get(row, 0):
                where = self._inputs.loader.rows.where(int(row))
                incident = Incident(
                    kind="prompt-set-aside",
                    summary=f"Scoring failed for {failures} replies in a row to {where}.",
                    action="That prompt is set aside until the reward code changes.",
                    advice="The reward's own incident has the stack and the input.",
                    step=self._step,
                )
                await self._reporter.incident(incident)
        return cursor

    async def _give_up(self) -> GaveUpError:
        groups, step, rounds = self._groups, self._step, self._rounds
        failed = sum(group.failed for group in groups)
        total = sum(len(group.scores) for group in groups)
        if failed > total / 2:
            return await self._rewards.give_up(f"{failed} of {total} episodes failed in {rounds} tries at step {step}")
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
        return await self._reporter.giving_up(incident)
