"""Where the loop gets its batches from."""

from __future__ import annotations

import functools
from typing import Protocol

from headway.controller.inputs import Inputs
from headway.controller.records import RunRecords
from headway.controller.rollouts.batches import BatchBuilder
from headway.controller.rollouts.collector import RolloutCollector
from headway.controller.rollouts.lagged import LaggedBatches
from headway.controller.rollouts.on_policy import OnPolicyBatches
from headway.controller.rollouts.pipeline import GroupPipeline
from headway.controller.state import TrainingState
from headway.controller.teachers.teacher import Teacher
from headway.controller.user_code import UserCode
from headway.runtime.reporter import Reporter
from headway.types import RolloutBatch


class BatchSource(Protocol):
    """Samples and scores each step's groups. The learners must hold the weights of the state that it is given."""

    @property
    def begun(self) -> bool:
        """Whether groups for the next step may be under way."""

    async def next_batch(self, state: TrainingState) -> RolloutBatch:
        """Return the batch of the step after `state`, and leave the learners free. Raises GaveUpError."""

    async def work_ahead(self, state: TrainingState) -> None:
        """Begin whatever can go on beside an evaluation or a checkpoint."""

    async def make_way(self) -> None:
        """Return once an evaluation can be sampled."""

    def cancel(self) -> None:
        """Drop the groups under way. Those that had ended are on the disk, and the others will be drawn again."""


def batch_source(
    inputs: Inputs,
    records: RunRecords,
    collector: RolloutCollector,
    user_code: UserCode,
    teacher: Teacher | None,
    reporter: Reporter,
) -> BatchSource:
    pipeline = GroupPipeline(inputs, records, collector, user_code, teacher)
    new_builder = functools.partial(
        BatchBuilder, inputs=inputs, records=records, user_code=user_code, reporter=reporter
    )
    if inputs.config.max_lag:
        return LaggedBatches(inputs, records, collector.sampler, pipeline, new_builder)
    return OnPolicyBatches(inputs, collector, pipeline, new_builder, teacher)
