"""Save and restore checkpoints, and write the final model."""

from __future__ import annotations

import logging
import time

from headway import protocol
from headway.config.config import Config
from headway.controller.records import RunRecords
from headway.controller.state import TrainingState
from headway.errors import InputError
from headway.learner.client.client import LearnerClient
from headway.runtime.reporter import Reporter
from headway.store import checkpoints, files

logger = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.01  # that checkpoints may take, unless `checkpoint.every` is set


class CheckpointManager:
    """The learners write a checkpoint's files. It exists only once the controller has renamed it into place."""

    def __init__(self, config: Config, records: RunRecords, learner: LearnerClient, reporter: Reporter) -> None:
        self._settings = config.checkpoint
        self._first_kl_coef = config.kl.coef
        self._records = records
        self._store = records.checkpoints
        self._learner = learner
        self._reporter = reporter
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._save_seconds = 0.0

    async def restore(self, up_to: int | None = None) -> TrainingState:
        """Give a freshly loaded learner the newest sound checkpoint, and return the state that goes with it."""
        records = self._records
        await records.on_disk(records.folder.remove_scratch, "the removal of half-written files")
        state = TrainingState(kl_coef=self._first_kl_coef)
        for step in reversed(await records.saved_steps()):
            if (up_to is None or step <= up_to) and await self._is_sound(step):
                state = await self._load(step)
                break
        logger.debug("starting from the weights of step %d; metrics go up to step %d", state.step, records.last_step)

        if state.step < records.first_step:
            assert records.origin
            raise InputError(
                f"{records.folder.path} has no sound checkpoint left, not even that of step {records.first_step}, at "
                f"which it was forked. Fork {records.origin.run} again, into another `out`."
            )
        if state.step > max(records.first_step, records.last_step):  # its line of metrics was torn
            await records.write_line(state.metrics)
        if state.step == 0 and not up_to:
            await records.keep_final(1, "No checkpoint is left, so the journal is replayed from step 1.")
        await records.expect_replay_after(state.step)
        self._saved_step = state.step
        self._saved_at = time.monotonic()
        return state

    async def save_if_due(self, state: TrainingState) -> float:
        """Return the seconds that saving took, or 0."""
        elapsed = time.monotonic() - self._saved_at
        if self._settings.every:
            due = state.step % self._settings.every == 0
        else:
            due = elapsed * _SHARE_OF_TIME >= self._save_seconds
        if due or state.step == self._records.log.best or elapsed >= self._settings.longest_interval:
            return await self.save(state)
        return 0.0

    async def save(self, state: TrainingState, *, prune: bool = True) -> float:
        """Save the state unless it is saved already, and return the seconds that took."""
        if state.step == self._saved_step:
            return 0.0
        began = time.monotonic()
        records, keep = self._records, self._settings.keep
        scratch = await records.write(lambda: self._store.begin(state.step), "a new folder")
        by_rank = await self._learner.ask(lambda: protocol.Save(scratch), f"the checkpoint of step {state.step}")
        checksums = {file: crc for own in by_rank for file, crc in own.items()}

        def commit() -> int:
            self._store.commit(scratch, state.step, checksums, state.stored())
            if prune:
                self._store.prune(keep, records.log.best, records.first_step)
            return self._store.steps()[-keep:][0]

        records.oldest_checkpoint = await records.write(commit, f"the commit of {self._store.path(state.step)}")
        self._saved_step = state.step
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - began
        logger.debug("step %d: saved a checkpoint in %.2f s", state.step, self._save_seconds)
        return self._save_seconds

    async def write_final(self, step: int) -> None:
        records, final = self._records, self._records.folder.final
        scratch = files.scratch_name(final.path)
        await records.write(scratch.mkdir, "a new folder")
        await self._learner.ask(lambda: protocol.Export(scratch), "the final model")
        users_files = await records.write(lambda: final.commit(scratch, step), f"the commit of {final.path}")
        if users_files:
            text = f"{final.path} now holds step {step}. Your files in it date from before: {', '.join(users_files)}."
            self._reporter.warn_once("final", text)

    async def _is_sound(self, step: int) -> bool:
        """Check a checkpoint against its checksums, and set it aside if it is damaged."""
        path = self._store.path(step)
        problem = await self._records.on_disk(lambda: checkpoints.damage(path), f"the check of {path}")
        if problem:
            aside = await self._records.on_disk(lambda: self._store.set_aside(step), "a rename")
            await self._records.report_damage(
                "checkpoint",
                f"The checkpoint of step {step} is damaged: {problem}.",
                f"Moved it to {aside.name}, and went back to the one before; the journal has the steps between.",
            )
        return not problem

    async def _load(self, step: int) -> TrainingState:
        path = self._store.path(step)
        await self._learner.ask(lambda: protocol.Restore(path), f"the checkpoint of step {step}")
        return TrainingState.from_stored(await self._records.on_disk(lambda: checkpoints.state_of(path), str(path)))
