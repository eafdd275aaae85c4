"""Name a collapse as it happens, with the command that goes on from before it."""

from __future__ import annotations

import shlex

from headway.config.config import Config
from headway.controller import collapse
from headway.controller.collapse import Collapse
from headway.controller.records import RunRecords
from headway.events import Incident, Metrics
from headway.runtime.reporter import Reporter
from headway.store import choosing, files, metrics

_OF_A_STEP = ("step", "lag", "reward", "reward_std", "loss", "sampled_entropy", "kl", "teacher_kl")
_QUIET_STEPS = 20  # after an alarm, within which the other signs are only its echoes


class CollapseWatch:
    """Follows metrics.jsonl, so a restart loses none of the history that a collapse is judged against."""

    def __init__(self, config: Config, records: RunRecords, reporter: Reporter) -> None:
        self._config = config
        self._records = records
        self._reporter = reporter
        self._cursor = metrics.Cursor()
        self._steps: list[Metrics] = []
        self._evaluated: list[Metrics] = []
        self._quiet_until = 0

    async def review(self, step: int) -> None:
        """Warn if the lines up to this step, the newest, show a collapse. Training goes on: it may recover."""
        await self._records.on_disk(self._read_new_lines, "metrics.jsonl")
        if step < self._quiet_until:
            return
        config = self._config
        found = collapse.in_steps(
            self._steps,
            config.prompts_per_step,
            supervised=config.algorithm.supervised,
            adaptive=config.curriculum.adaptive,
        )
        if not found and self._evaluated and self._evaluated[-1]["step"] == step and not config.judge:
            found = collapse.in_evaluations(self._evaluated, self._steps, config.prompts_per_step)
        if not found:
            return
        self._quiet_until = step + _QUIET_STEPS
        way_back = await self._records.on_disk(lambda: self._way_back(found), "the list of its steps")
        incident = Incident(
            kind=f"collapse-{found.kind}",
            summary=f"The run seems to have collapsed. {found.summary}",
            action="Carrying on.",
            advice=f"{found.advice} {way_back}".strip(),
            step=step,
        )
        await self._reporter.incident(incident, advise=True)

    def _read_new_lines(self) -> None:
        update = metrics.follow(self._records.folder.path, self._cursor)
        self._cursor = update.cursor
        if update.from_start:
            self._steps, self._evaluated = [], []
        for line in update.lines:
            if "episodes" in line:
                self._steps.append({name: line[name] for name in _OF_A_STEP if name in line})
            if line.get("eval_reward") is not None:
                self._evaluated.append(line)

    def _way_back(self, found: Collapse) -> str:
        run, first = self._records.folder.path, self._records.first_step
        steps = [step for step in (first, *choosing.rebuildable(run)) if step <= max(found.last_good, first)]
        step = max(steps)
        words = ["headway", "train", "--fork", f"{run}@{step}"]
        words += ["--out", str(files.unused_name(run.with_name(f"{run.name}-fork")))]
        if found.kind != "held-out":
            words += ["--optimizer.lr", f"{(self._config.optimizer.lr or 0) / 10:.3g}"]
        which = "the last good step" if step >= found.last_good else "the last good step that can still be rebuilt"
        return f"To go on from {which}: `{shlex.join(words)}`."
