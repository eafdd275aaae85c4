"""The one loop. A step is sampled, scored, journalled, learned from and recorded, in that order.

Nothing is learned that the journal does not hold, so recovery is this same loop, started from a checkpoint.
"""

from __future__ import annotations

import time
from dataclasses import replace

from headway.controller import health
from headway.controller.checkpoints import CheckpointManager
from headway.controller.inputs import Inputs
from headway.controller.prefetch import RolloutPrefetcher
from headway.controller.rollouts import RolloutCollector
from headway.controller.samplers.builtin import InferenceBackend
from headway.controller.update import PolicyUpdater, TrainingState
from headway.errors import GaveUpError
from headway.events import Metrics, Started, StepDone
from headway.learner.client.client import LearnerClient
from headway.rewards.manager import RewardManager
from headway.runtime.reporter import Reporter
from headway.types import DataCursor, Group, RolloutBatch


class Controller:
    def __init__(
        self,
        inputs: Inputs,
        books: CheckpointManager,
        learner: LearnerClient,
        source: InferenceBackend,
        scorer: RewardManager,
        reporter: Reporter,
    ) -> None:
        self._eval, self._steps = inputs.config.eval, inputs.steps
        self._books, self._learner, self._reporter = books, learner, reporter
        self._collector = RolloutCollector(inputs, source, scorer, reporter)
        self._source, self._ahead = source, RolloutPrefetcher(self._collect, inputs.config.max_lag, inputs.steps)
        self._updater = PolicyUpdater(inputs.config, learner, scorer.advantages)
        self._health = health.HealthMonitor(inputs.config, scorer, reporter)

    async def train(self) -> None:
        """Take a freshly loaded learner to the last step. Called again whenever the learner is replaced."""
        try:
            await self._train()
        finally:
            self._ahead.cancel()

    async def _train(self) -> None:
        books = self._books
        state = await books.restore()
        self._reporter.send(Started(max(books.log.last, 0), self._steps))
        if self._eval and books.log.last < 0:
            await self._record({"step": 0}, [])

        began, saving = time.monotonic(), 0.0
        while state.step < self._steps:
            batch = await self._next_round(state)
            state, learned = await self._updater.teach(batch, state)
            line = {"step": state.step, "seconds": time.monotonic() - began} | health.summary(batch.groups)
            line |= {"lag": state.step - 1 - min(group.version for group in batch.groups)}
            state = replace(state, line=line | learned | dict(batch.metadata.metrics) | {"save_seconds": saving})
            if state.step > books.log.last:  # or else it was finished before a restart, and is only being replayed
                state = replace(state, line=await self._record(state.line, batch.groups))
                self._learner.progressed()
                await self._health.review(state.line, batch.groups, last=state.step == self._steps)
            else:
                books.compare(state.step, learned)
            began = time.monotonic()
            saving = await books.checkpoint(state) if books.checkpoint_due(state.step) else 0.0

        await books.checkpoint(state)
        await books.finish(state.step)

    async def _next_round(self, state: TrainingState) -> RolloutBatch:
        if not self._ahead.begun and (journalled := await self._books.replay(state.step + 1)):
            return journalled
        try:
            await self._source.publish(state.step)
            return await self._ahead.take(state.step + 1, state.position)
        except GaveUpError:
            await self._books.checkpoint(state)  # so that what has been learned can be exported
            raise

    async def _collect(self, step: int, position: DataCursor) -> RolloutBatch:
        batch = await self._collector.round(step, position)
        await self._books.journal(batch)
        return batch

    async def _record(self, line: Metrics, groups: list[Group]) -> Metrics:
        """Evaluate if it is time to, then write the step's one line and show it."""
        step = line["step"]
        if self._eval and (step % self._eval.every == 0 or step == self._steps):
            began, baseline = time.monotonic(), await self._books.baseline(step)
            await self._ahead.settle()
            await self._source.publish(step)
            held_out, measured = await self._collector.held_out(step, baseline)
            await self._books.journal_held_out(step, held_out)
            measured |= {"seconds": time.monotonic() - began}
            line = line | {f"eval_{name}": value for name, value in measured.items()}
            groups = groups or held_out
        await self._books.record(line)
        prompt = groups[0].task.prompt
        shown = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        self._reporter.send(
            StepDone(metrics=line, steps=self._steps, prompt=shown[-500:], reply=groups[0].texts[0][:500])
        )
        return line
