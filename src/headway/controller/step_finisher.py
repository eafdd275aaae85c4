"""What follows a step's update: evaluate if it is time to, write the step's line of metrics, show it and check it."""

from __future__ import annotations

import time

from headway import content
from headway.controller import metrics
from headway.controller.collapse_watch import CollapseWatch
from headway.controller.evaluation import Evaluator
from headway.controller.health import HealthMonitor
from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.rollouts.collector import RolloutCollector
from headway.controller.rollouts.source import BatchSource
from headway.events import Metrics, Started, StepDone
from headway.learner.client.client import LearnerClient
from headway.rewards.manager import RewardManager
from headway.runtime.reporter import Reporter
from headway.types import Group, RolloutBatch

_SHOWN_CHARACTERS = 500  # of the prompt and the completion on the display


class StepFinisher:
    """Records each step exactly once, however often it is replayed."""

    def __init__(
        self,
        inputs: Inputs,
        records: RunRecords,
        collector: RolloutCollector,
        batches: BatchSource,
        learner: LearnerClient,
        rewards: RewardManager,
        reporter: Reporter,
    ) -> None:
        self._steps = inputs.steps
        self._supervised = inputs.config.algorithm.supervised
        self._records = records
        self._batches = batches
        self._sampler = collector.sampler
        self._learner = learner
        self._reporter = reporter
        self._evaluator = Evaluator(inputs, collector, learner, reporter)
        self._health = HealthMonitor(inputs.config, rewards, reporter)
        self._collapse = CollapseWatch(inputs.config, records, reporter)
        self._step_began = 0.0
        self._save_seconds = 0.0

    async def begin(self) -> None:
        """Announce that training starts. A run's first weights get a line, if they are evaluated or forked."""
        first = self._records.first_step
        self._reporter.send(Started(max(self._records.last_step, first), self._steps))
        if self._records.last_step < 0 and (first or self._evaluator.is_due(0)):
            await self._record({"step": first}, [], evaluate=self._evaluator.is_due(0))
        self._step_began = time.monotonic()
        self._save_seconds = 0.0

    async def finish(self, batch: RolloutBatch, update_metrics: Metrics) -> Metrics:
        """Return the step's line. Raises GaveUpError if the run keeps failing."""
        step = batch.metadata.step
        line: Metrics = {"step": step, "seconds": time.monotonic() - self._step_began}
        line |= metrics.of_groups(batch.groups)
        line |= {} if self._supervised else metrics.of_sampling(batch.groups)
        line["lag"] = step - 1 - min(group.version for group in batch.groups)
        line |= update_metrics | dict(batch.metadata.metrics)
        line["save_seconds"] = self._save_seconds

        if step > self._records.last_step:
            line = await self._record(line, batch.groups, evaluate=self._evaluator.is_due(step))
            self._learner.progressed()
            await self._collapse.review(step)
            await self._health.review(line, batch.groups, last=step == self._steps)
        else:  # it was finished before a restart
            self._records.compare_replay(step, update_metrics)
        self._step_began = time.monotonic()
        return line

    def record_save_seconds(self, seconds: float) -> None:
        """A checkpoint is written after its step's line, so its time counts in the next step."""
        self._save_seconds = seconds

    async def _record(self, line: Metrics, groups: list[Group], *, evaluate: bool) -> Metrics:
        if evaluate:
            held_out, measured = await self._evaluate(line["step"])
            line = line | measured
            groups = groups or held_out
        await self._records.write_line(line)
        if not groups:
            return line

        prompt_text = content.text_of(groups[0].task.messages[-1].get("content"), content.SHOWN)
        reply = groups[0].texts[0][:_SHOWN_CHARACTERS]
        self._reporter.send(
            StepDone(metrics=line, steps=self._steps, prompt=prompt_text[-_SHOWN_CHARACTERS:], reply=reply)
        )
        return line

    async def _evaluate(self, step: int) -> tuple[list[Group], Metrics]:
        began = time.monotonic()
        rivals = await self._records.first_evaluation(before=step)
        await self._sampler.publish(step)
        await self._batches.make_way()
        evaluation = await self._evaluator.evaluate(step, rivals)
        await self._records.write_evaluation(step, evaluation.groups)
        if self._records.last_step < 0 and evaluation.summary and (advice := evaluation.summary.advice()):
            self._reporter.notice(f"Held out, before training: {advice}")
        return evaluation.groups, evaluation.metrics() | {"eval_seconds": time.monotonic() - began}
