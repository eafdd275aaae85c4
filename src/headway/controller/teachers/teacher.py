"""Give each sampled token its teacher's log-prob. The journal keeps those, so a replay needs no teacher."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from headway.controller.inputs import Inputs
from headway.controller.teachers.local import LocalTeacher
from headway.controller.update import as_sequences
from headway.errors import InputError
from headway.events import Incident, Job
from headway.runtime.reporter import Reporter
from headway.types import Completion, Floats, Group, TrainingSample


class TeacherBackend(Protocol):
    """Computes a teacher's log-probs. Every wait must have a deadline."""

    async def open(self) -> None:
        """Check that the teacher can read the policy's tokens. Raises InputError."""

    async def logprobs(self, sequences: list[TrainingSample], what: str) -> list[Floats]:
        """Return the log-probs of each sequence's trained tokens."""

    async def close(self) -> None: ...


class Teacher:
    """Grades groups, through a backend that is open."""

    def __init__(self, backend: TeacherBackend, reporter: Reporter) -> None:
        self._backend = backend
        self._reporter = reporter

    async def grade(self, groups: list[Group], measured: dict[str, float], step: int) -> list[Group]:
        """Return the groups with the teacher's log-probs, and add the seconds that took to `measured`."""
        began = time.monotonic()
        samples = [
            TrainingSample.of(number, group.task, completion)
            for number, group in enumerate(groups)
            for completion in group.completions
        ]
        if any(sample.prompt_pictures or sample.pictures for sample in samples):
            raise InputError(f"A teacher reads only text, and step {step} has a picture. Remove `teacher`.")
        by_sample = as_sequences(samples)
        sequences = [sequence for own in by_sample for sequence in own]
        found = await self._backend.logprobs(sequences, f"the teacher's log-probs of step {step}") if sequences else []
        await self._require_finite(found, step)
        pieces, counts = iter(found), map(len, by_sample)

        def graded(completion: Completion) -> Completion:
            logprobs = np.zeros(len(completion.ids), np.float32)
            logprobs[completion.sampled] = np.concatenate([[], *(next(pieces) for _ in range(next(counts)))])
            return replace(completion, teacher_logprobs=logprobs)

        groups = [
            replace(group, completions=[graded(completion) for completion in group.completions]) for group in groups
        ]
        measured["teacher_seconds"] = measured.get("teacher_seconds", 0) + time.monotonic() - began
        return groups

    async def _require_finite(self, logprobs: list[Floats], step: int) -> None:
        if not all(np.isfinite(values).all() for values in logprobs):
            incident = Incident(
                kind="gave-up-teacher",
                summary=f"The teacher's log-probs of step {step} are not all finite.",
                action="Gave up, before anything was learned from them.",
                advice="If it runs in float16, use bfloat16 or float32. Otherwise check its weights.",
                step=step,
            )
            raise await self._reporter.giving_up(incident)


@contextlib.asynccontextmanager
async def opened(inputs: Inputs, job: Job, reporter: Reporter) -> AsyncIterator[Teacher | None]:
    """Yield the teacher that the settings name, checked and ready, or None if they name none. Raises InputError."""
    settings = inputs.config.teacher
    if settings is None:
        yield None
        return
    if inputs.picture_tokens:
        raise InputError("A teacher reads only text, and the data has pictures. Remove `teacher`.")
    backend: TeacherBackend
    if settings.url:
        from headway.controller.teachers.server import ServerTeacher

        backend = ServerTeacher(settings, inputs, reporter, restarted=job.restarted)
    else:
        backend = LocalTeacher(inputs, job, reporter)
    try:
        await backend.open()
        yield Teacher(backend, reporter)
    finally:
        await backend.close()
