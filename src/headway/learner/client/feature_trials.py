"""The controller's side of the load check: ask for one feature at a time, and remember those that crash a learner."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from headway.events import Incident
from headway.protocol import DropFeature, FeatureVerdict, PendingFeatures, Request, TryFeature
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.store import features

AskAll = Callable[[Callable[[], Request[Any]], str], Awaitable[list[Any]]]

_INTERRUPTIONS = 2  # one may be a kill from outside that merely came at that moment


class FeatureTrials:
    """Has the learners try each feature in turn, and records the attempts in the run folder, to outlast a crash."""

    def __init__(self, reporter: Reporter, seconds: float, *, recorded: bool = True) -> None:
        """seconds: the deadline for the disk. Only the learners' trials are `recorded` there, and not a teacher's."""
        self._folder = reporter.folder if recorded else None
        self._reporter = reporter
        self._seconds = seconds
        self._record: features.FeatureRecord | None = None

    async def run(self, ranks: list[PendingFeatures], ask: AskAll) -> list[FeatureVerdict]:
        """Return a verdict for each feature. It is on only if every rank wants it, and it passes on all."""
        record = await self._open(ranks[0].platform)
        verdicts = []
        unwanted = {name: why for rank in ranks for name, why in rank.unwanted.items()}
        for name in ranks[0].features:
            if name in unwanted:
                verdict = FeatureVerdict(name, on=False, why=unwanted[name])
            elif name in record.crashed:
                verdict = FeatureVerdict(name, on=False, why=record.crashed[name], fault=True)
            else:
                verdict = await self._try(name, record, ask)
            verdicts.append(verdict)
            if verdict.fault:
                text = f"{name} is off, because {verdict.why}. The plain path stands in, which costs time or memory."
                self._reporter.warn_once(f"feature-{name}", text)
        record.trying = None
        record.features = {verdict.feature: {"on": verdict.on, "why": verdict.why} for verdict in verdicts}
        await self._save()
        return verdicts

    async def crashed(self, name: str, why: str, evidence: dict[str, str]) -> None:
        """Note that trying this feature cost us the learners, so that their replacements do without it."""
        assert self._record
        self._record.crashed.setdefault(name, why)  # a learner that has named the cause may then die of it
        self._record.trying = None
        await self._save()
        incident = Incident(
            kind=f"feature-{name}",
            summary=f"{name} is off, because {why}.",
            action="Restarting the learner without it.",
            advice=f"To skip this next time, set features.{name.rpartition('.')[2]} = false. "
            f"To try it again in this run, delete {features.NAME}.",
            evidence=evidence,
        )
        await self._reporter.incident(incident)

    async def _try(self, name: str, record: features.FeatureRecord, ask: AskAll) -> FeatureVerdict:
        record.trying = name
        await self._save()
        try:
            verdicts: list[FeatureVerdict] = await ask(functools.partial(TryFeature, name), f"the check of {name}")
        except asyncio.CancelledError:  # the run has been told to stop, which says nothing of the feature
            record.trying = None
            await self._save()
            raise
        record.interruptions.pop(name, None)
        failed = [verdict for verdict in verdicts if not verdict.on]
        if 0 < len(failed) < len(verdicts):
            await ask(functools.partial(DropFeature, name), f"the removal of {name}")
        return failed[0] if failed else verdicts[0]

    async def _open(self, platform: str) -> features.FeatureRecord:
        """Return the record of earlier trials, or an empty one if those were on another platform."""
        folder = self._folder
        if self._record is None and folder:
            record = await offload(lambda: features.read(folder), what=features.NAME, seconds=self._seconds)
            if record.trying:  # the whole run ended there, as it does when a kernel takes the machine down
                record.interruptions[record.trying] = record.interruptions.get(record.trying, 0) + 1
                if record.interruptions[record.trying] >= _INTERRUPTIONS:
                    record.crashed[record.trying] = f"the run ended {_INTERRUPTIONS} times in a row while trying it"
            self._record = record
        if self._record is None or self._record.platform != platform:
            self._record = features.FeatureRecord(platform)
        return self._record

    async def _save(self) -> None:
        folder = self._folder
        record = self._record
        if folder and record:
            await offload(lambda: features.write(folder, record), what=features.NAME, seconds=self._seconds)
