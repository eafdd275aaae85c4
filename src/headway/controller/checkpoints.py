"""The run folder as the controller uses it: every touch of the disk under a deadline, checkpoints on a budget."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import TypeVar

from headway import protocol
from headway.config.config import Config
from headway.controller.update import TrainingState
from headway.errors import InputError
from headway.events import Incident, Metrics
from headway.learner.client.client import LearnerClient
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.store import checkpoints, files, metrics
from headway.store.checkpoints import Checkpoints
from headway.store.folder import RunFolder
from headway.store.journal import Journal
from headway.store.metrics import MetricsLog
from headway.types import Group, RolloutBatch

T = TypeVar("T")

_SHARE_OF_TIME = 0.01
_REPLAY_TOLERANCE = 0.2  # well above what rounding does in bfloat16


class CheckpointManager:
    log: MetricsLog

    def __init__(self, config: Config, learner: LearnerClient, reporter: Reporter) -> None:
        self._config, self._learner, self._reporter = config, learner, reporter
        self.folder, self._journal, self._checkpoints = (
            RunFolder(config.out),
            Journal(config.out),
            Checkpoints(config.out),
        )
        self._saved, self._saved_at, self._save_seconds = 0, time.monotonic(), 0.0
        self._oldest_needed = 0
        self._to_replay: dict[int, Metrics] = {}  # the lines of the steps that follow the restored checkpoint
        self.before_writing: Callable[[], None] | None = None  # run once, so that a refused resume changes nothing

    async def on_disk(self, work: Callable[[], T], what: str) -> T:
        return await offload(work, what=what, seconds=self._config.deadlines.stall)

    async def open(self) -> bool:
        """Return whether the folder holds any work."""
        self.log = await self.on_disk(lambda: MetricsLog(self.folder.path), "metrics.jsonl")
        found = (self._journal.steps, self._checkpoints.steps, self.folder.final.step)
        return await self.on_disk(lambda: self.log.last > 0 or any(look() for look in found), "its files")

    async def steps_done(self) -> int:
        return max([0, self.log.last, *await self.on_disk(self._checkpoints.steps, "the list of checkpoints")])

    async def require_a_way_back(self) -> None:
        """Raise InputError if final/ is all that is left of the run's weights, so that resuming would start over."""

        def only_final() -> bool:
            return bool(self.folder.final.step()) and not (self._checkpoints.steps() or self._journal.replay(1))

        if await self.on_disk(only_final, "its files"):
            raise InputError(
                f"{self.folder.path} has no checkpoint left, and its journal does not go back to step 1, so it cannot "
                f'go on. Its result is intact. To train on from it, give a new run model = "{self.folder.final.path}".'
            )

    async def restore(self, up_to: int | None = None) -> TrainingState:
        """Give a freshly loaded learner the newest sound checkpoint, and return the state that goes with it."""
        await self.on_disk(self.folder.remove_scratch, "the removal of half-written files")
        state = TrainingState(kl_coef=self._config.kl.coef)
        saved = await self.on_disk(self._checkpoints.steps, "the list of checkpoints")
        for step in reversed([step for step in saved if up_to is None or step <= up_to]):
            path = self._checkpoints.path(step)
            if problem := await self.on_disk(functools.partial(checkpoints.damage, path), f"the check of {path}"):
                aside = await self.on_disk(functools.partial(self._checkpoints.set_aside, step), "a rename")
                action = (
                    f"Moved it to {aside.name}, and went back to the one before; the journal has the steps between."
                )
                await self._damaged("checkpoint", f"The checkpoint of step {step} is damaged: {problem}.", action)
                continue
            await self._learner.ask(functools.partial(protocol.Restore, path), f"the checkpoint of step {step}")
            state = TrainingState.from_stored(
                await self.on_disk(functools.partial(checkpoints.state_of, path), str(path))
            )
            break
        if self.log.last < state.step > 0:
            await self.record(state.line)
        if not (state.step or up_to):
            await self._keep_final(1, "No checkpoint is left, so the journal is replayed from step 1.")
        self._to_replay = await self.on_disk(lambda: self._lines_after(state.step), "metrics.jsonl")
        self._saved, self._saved_at = state.step, time.monotonic()
        return state

    async def journalled(self, step: int) -> RolloutBatch:
        """Return a step from the journal. Raises InputError."""
        found = await self.on_disk(lambda: self._journal.replay(step), str(self._journal.path(step)))
        if found is None:
            raise InputError(f"Step {step} of the journal is missing, thinned or damaged.")
        return found

    def compare(self, step: int, learned: Metrics) -> Metrics:
        """Warn if a replayed step has not done what it did the first time. Return its line of that time."""
        line = self._to_replay.pop(step, {"step": step})
        before, now = line.get("grad_norm"), learned.get("grad_norm")
        if before and now and not math.isclose(before, now, rel_tol=_REPLAY_TOLERANCE, abs_tol=1e-6):
            self._reporter.warn_once(
                "replay",
                f"Replaying step {step} gave a gradient of norm {now:.4g}, where the run had {before:.4g}. So the "
                "weights are not those that its metrics describe. Has the loss, the advantage or dtype been changed?",
            )
        return line

    async def replay(self, step: int) -> RolloutBatch | None:
        """Return the step from the journal. If it has to be sampled again, so have all that followed it."""
        path = self._journal.path(step)
        found, written = await self.on_disk(lambda: (self._journal.replay(step), path.exists()), str(path))
        if found is None and (written or step <= self.log.last):
            await self._keep_final(step, f"Training starts again at step {step}.")
            await self.on_disk(lambda: self.log.rewind(step - 1), "the rewind of metrics.jsonl")
            await self.on_disk(lambda: self._journal.set_aside_from(step), "the rewind of the journal")
            action = (
                "Sampling again from there. What was recorded of later steps is kept in unusable-* and metrics.dropped."
            )
            await self._damaged("journal", f"Step {step} is missing from the journal, or damaged.", action)
        return found

    async def journal(self, batch: RolloutBatch) -> None:
        step = batch.metadata.step

        def write() -> None:
            self._journal.write(step, batch.groups, batch.metadata)
            self._journal.trim(self._config.checkpoint.journal_gb * 2**30, self._oldest_needed)

        await self._write(write, f"the write of {self._journal.path(step)}")

    async def journal_held_out(self, step: int, groups: list[Group]) -> None:
        await self._write(lambda: self._journal.write(step, groups), f"the write of {self._journal.path(step, True)}")

    async def baseline(self, step: int) -> list[Group]:
        """Return what a judge compares this step's held-out replies with."""
        if not self._config.judge:
            return []
        return await self.on_disk(lambda: self._journal.first_evaluation(before=step), "the first evaluation")

    async def record(self, line: Metrics) -> None:
        await self._write(lambda: self.log.append(line), "the write of metrics.jsonl")

    def checkpoint_due(self, step: int) -> bool:
        settings, elapsed = self._config.checkpoint, time.monotonic() - self._saved_at
        cheap = step % settings.every == 0 if settings.every else elapsed * _SHARE_OF_TIME >= self._save_seconds
        return cheap or step == self.log.best or elapsed >= settings.longest_interval

    async def checkpoint(self, state: TrainingState, *, prune: bool = True) -> float:
        """Save the state unless it is saved already, and return the seconds that took."""
        if state.step == self._saved:
            return 0.0
        began, keep = time.monotonic(), self._config.checkpoint.keep
        scratch = await self._write(lambda: self._checkpoints.begin(state.step), "a new folder")
        written = await self._learner.ask(lambda: protocol.Save(scratch), f"the checkpoint of step {state.step}")
        checksums = {file: crc for own in written for file, crc in own.items()}

        def commit() -> int:
            self._checkpoints.commit(scratch, state.step, checksums, state.stored())
            if prune:
                self._checkpoints.prune(keep, self.log.best)
            return self._checkpoints.steps()[-keep:][0]

        self._oldest_needed = await self._write(commit, f"the commit of {self._checkpoints.path(state.step)}")
        self._saved, self._saved_at, self._save_seconds = state.step, time.monotonic(), time.monotonic() - began
        return self._save_seconds

    async def finish(self, step: int) -> None:
        final = self.folder.final
        scratch = files.scratch_name(final.path)
        await self._write(scratch.mkdir, "a new folder")
        await self._learner.ask(lambda: protocol.Export(scratch), "the final model")
        if kept := await self._write(lambda: final.commit(scratch, step), f"the commit of {final.path}"):
            text = f"{final.path} now holds step {step}. Your files in it date from before: {', '.join(kept)}."
            self._reporter.warn_once("final", text)

    async def _keep_final(self, step: int, why: str) -> None:
        """Move the result aside if its step is about to be learned anew, since it may be the only copy."""
        final = self.folder.final
        if step <= (await self.on_disk(final.step, str(final.path)) or 0):
            aside = await self.on_disk(final.set_aside, "a rename")
            self._reporter.warn_once(str(aside), f"{why} The earlier result is kept in {aside}.")

    def _lines_after(self, step: int) -> dict[int, Metrics]:
        lines = metrics.read(self.folder.path) if self.log.last > step else []
        return {line["step"]: line for line in lines if line["step"] > step}

    async def _write(self, work: Callable[[], T], what: str) -> T:
        if first := self.before_writing:
            await self.on_disk(first, "the write of config.toml")
            self.before_writing = None
        return await self.on_disk(work, what)

    async def _damaged(self, what: str, summary: str, action: str) -> None:
        advice = "If nobody edited or deleted it, suspect the disk."
        await self._reporter.incident(
            Incident(kind=f"damaged-{what}", summary=summary, action=action, advice=advice), every_time=True
        )
