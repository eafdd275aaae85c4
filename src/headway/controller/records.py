"""The journal and the metrics as the controller uses them. Every touch of the disk has a deadline."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from headway.config.config import Config
from headway.errors import InputError
from headway.events import Incident, Metrics
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.store import fork, metrics
from headway.store.checkpoints import Checkpoints
from headway.store.folder import RunFolder
from headway.store.fork import Origin, origin_of
from headway.store.journal import Journal
from headway.store.metrics import MetricsLog
from headway.store.pending import PendingGroups
from headway.types import Group, RolloutBatch

T = TypeVar("T")

_REPLAY_TOLERANCE = 0.2  # well above what rounding does in bfloat16


class RunRecords:
    """The run folder of a run that is training. Call `open` first."""

    log: MetricsLog

    def __init__(self, config: Config, reporter: Reporter) -> None:
        self._config = config
        self._reporter = reporter
        self.folder = RunFolder(config.out)
        self.checkpoints = Checkpoints(config.out)
        self._journal = Journal(config.out)
        self.pending = PendingGroups(config.out)
        self._lines_to_replay: dict[int, Metrics] = {}
        self.origin: Origin | None = None  # if the run is a fork
        self.oldest_checkpoint = 0  # the journal stays whole after this step, so that it can be replayed from there
        self.before_writing: Callable[[], None] | None = None  # run once, so that a refused resume changes nothing

    @property
    def last_step(self) -> int:
        """The last step with a line of metrics, or −1."""
        return self.log.last

    @property
    def first_step(self) -> int:
        """The step whose weights the run began with. It is evaluated, but was not trained here."""
        return self.origin.step if self.origin else 0

    async def on_disk(self, work: Callable[[], T], what: str) -> T:
        return await offload(work, what=what, seconds=self._config.deadlines.stall)

    async def write(self, work: Callable[[], T], what: str) -> T:
        """Like `on_disk`, for work that adds to the run."""
        if self.before_writing:
            await self.on_disk(self.before_writing, "the write of config.toml")
            self.before_writing = None
        return await self.on_disk(work, what)

    async def open(self) -> bool:
        """Return whether the folder holds any work."""

        def has_work() -> bool:
            self.origin = origin_of(self.folder.path)
            return bool(
                self.log.last > 0 or self._journal.steps() or self.checkpoints.steps() or self.folder.final.step()
            )

        self.log = await self.on_disk(lambda: MetricsLog(self.folder.path), "metrics.jsonl")
        return await self.on_disk(has_work, "its files")

    async def start_afresh(self, origin: Origin | None) -> None:
        """Forget an earlier try in this folder, which left no work. It may have had other settings."""
        await self.on_disk(lambda: self.log.rewind(-1), "metrics.jsonl")
        await self.on_disk(lambda: (self.folder.path / fork.NAME).unlink(missing_ok=True), fork.NAME)
        self.origin = origin
        if origin:
            await self.write(lambda: fork.write(self.folder.path, origin), f"the write of {fork.NAME}")

    async def saved_steps(self) -> list[int]:
        return await self.on_disk(self.checkpoints.steps, "the list of checkpoints")

    async def steps_done(self) -> int:
        return max([0, self.log.last, *await self.saved_steps()])

    async def require_a_way_back(self) -> None:
        """Raise InputError if final/ is all that is left of the run's weights, so that resuming would start over."""

        def only_final() -> bool:
            return bool(self.folder.final.step()) and not (self.checkpoints.steps() or self._journal.replay(1))

        if await self.on_disk(only_final, "its files"):
            raise InputError(
                f"{self.folder.path} has no checkpoint left, and its journal does not go back to step 1, so it cannot "
                f'go on. Its result is intact. To train on from it, give a new run model = "{self.folder.final.path}".'
            )

    async def write_line(self, line: Metrics) -> None:
        await self.write(lambda: self.log.append(line), "the write of metrics.jsonl")

    async def write_batch(self, batch: RolloutBatch) -> None:
        step, cursor = batch.metadata.step, batch.metadata.position

        def write() -> None:
            self._journal.write(step, batch.groups, batch.metadata)
            self.pending.remove(lambda place: place <= cursor.drawn or place in cursor.ahead)
            self._journal.trim(self._config.checkpoint.journal_gb * 2**30, self.oldest_checkpoint)

        await self.write(write, f"the write of {self._journal.path(step)}")

    async def drop_pending(self) -> None:
        """Have the groups that are not yet in a step sampled again."""
        await self.on_disk(self.pending.remove, "the removal of the pending groups")

    async def write_evaluation(self, step: int, groups: list[Group]) -> None:
        path = self._journal.path(step, held_out=True)
        await self.write(lambda: self._journal.write(step, groups), f"the write of {path}")

    async def first_evaluation(self, before: int) -> list[Group]:
        """Return what a judge compares a later evaluation with. Without a judge, nothing is read."""
        if not self._config.judge:
            return []
        return await self.on_disk(lambda: self._journal.first_evaluation(before=before), "the first evaluation")

    async def read_batch(self, step: int) -> RolloutBatch | None:
        """Return a step from the journal, or None if it is missing, thinned or damaged."""
        return await self.on_disk(lambda: self._journal.replay(step), str(self._journal.path(step)))

    async def batch_to_replay(self, step: int) -> RolloutBatch | None:
        """Return a step from the journal. If it was done and is lost, go back so that it is sampled again."""
        path = self._journal.path(step)
        batch, written = await self.on_disk(lambda: (self._journal.replay(step), path.exists()), str(path))
        if batch is None and (written or step <= self.log.last):
            await self.keep_final(step, f"Training starts again at step {step}.")
            await self.drop_pending()
            await self.on_disk(lambda: self.log.rewind(step - 1), "the rewind of metrics.jsonl")
            await self.on_disk(lambda: self._journal.set_aside_from(step), "the rewind of the journal")
            await self.report_damage(
                "journal",
                f"Step {step} is missing from the journal, or damaged.",
                "Sampling again from there. "
                "What was recorded of later steps is kept in unusable-* and metrics.dropped.",
            )
        return batch

    async def expect_replay_after(self, step: int) -> None:
        """Read the lines of the later steps, for `compare_replay`."""

        def read() -> dict[int, Metrics]:
            lines = metrics.read(self.folder.path) if metrics.last_step(self.folder.path) > step else []
            return {line["step"]: line for line in lines if line["step"] > step}

        self._lines_to_replay = await self.on_disk(read, "metrics.jsonl")

    def compare_replay(self, step: int, learned: Metrics) -> Metrics:
        """Warn if a replayed step has not done what it did the first time. Return its line of that time."""
        line = self._lines_to_replay.pop(step, {"step": step})
        before, now = line.get("grad_norm"), learned.get("grad_norm")
        if before and now and not math.isclose(before, now, rel_tol=_REPLAY_TOLERANCE, abs_tol=1e-6):
            self._reporter.warn_once(
                "replay",
                f"Replaying step {step} gave a gradient of norm {now:.4g}, where the run had {before:.4g}. So the "
                "weights are not those that its metrics describe. Has the loss, the advantage or dtype been changed?",
            )
        return line

    async def keep_final(self, step: int, why: str) -> None:
        """Move final/ aside if its step is about to be learned anew, since it may be the only copy."""
        final = self.folder.final
        final_step = await self.on_disk(final.step, str(final.path)) or 0
        if step <= final_step:
            aside = await self.on_disk(final.set_aside, "a rename")
            self._reporter.warn_once(str(aside), f"{why} The earlier result is kept in {aside}.")

    async def report_damage(self, what: str, summary: str, action: str) -> None:
        advice = "If nobody edited or deleted it, suspect the disk."
        incident = Incident(kind=f"damaged-{what}", summary=summary, action=action, advice=advice)
        await self._reporter.incident(incident, every_time=True)
