"""The public, read-only view of a run folder."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headway.errors import InputError
from headway.store import metrics, status
from headway.store.folder import RunFolder
from headway.utils.text import summarize

if TYPE_CHECKING:
    import pyarrow as pa

    from headway.episode import Episode


class Run:
    """Read-only access to a run's metrics, episodes, settings and status, during training or afterwards.

    Get one from `headway.train` or `headway.open_run`. Nothing is cached: each access reads the run folder again, so
    the same object shows a live run's progress. It loads no model and does not need torch.

    Example:
        run = headway.open_run("runs/a")
        print(run.step, run.status()["state"])
        rewards = [line.get("reward") for line in run.metrics()]
        for episode in run.episodes(step=1):
            print(episode.reward, episode.text)
    """

    def __init__(self, path: str | Path) -> None:
        """Open the run folder at `path`. Raises InputError if it is not one, or is from a newer headway."""
        self._folder = RunFolder.existing(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        """Stand for the run folder, so that a Run can be evaluated, exported, or be the next `model` or `fork`."""
        return str(self.path)

    @property
    def path(self) -> Path:
        """The run folder, which the setting `out` named, as an absolute path."""
        return self._folder.path

    @property
    def final(self) -> Path:
        """The folder of the final model: a LoRA adapter for PEFT to load, or else a whole model for transformers.

        It is written when the run finishes. Before that, this path may not exist, or may hold the result of an earlier
        finish of a run that has since been extended.
        """
        return self._folder.final.path

    @property
    def step(self) -> int:
        """The number of finished training steps: the newest step in metrics.jsonl, or 0 if there is none."""
        return metrics.last_step(self.path)

    @property
    def config(self) -> dict[str, Any]:
        """The settings in the run's config.toml, with defaults filled in, as in `run.config["optimizer"]["lr"]`.

        Settings that are None are left out, as is `notify`. Secrets and Python objects appear as placeholders.
        Raises InputError if the file cannot be read, as when the run is still starting.
        """
        return self._folder.settings()

    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of metrics.jsonl: one dict a step, oldest first.

        Every dict has "step". Other keys vary: those of an evaluation, such as "eval_reward", are only in the steps
        that were evaluated, and step 0 is the starting model. A value that was NaN or infinite is None. A line that is
        half written or damaged is skipped.
        """
        return list(metrics.read(self.path))

    def status(self) -> dict[str, Any]:
        """Return the run's current state, as `headway status --json` prints it.

        Keys:
            state: "starting", "running" or "recovering" while the run is live. Afterwards "finished", "failed",
                "stopped" (by a signal such as Ctrl-C) or "interrupted" (killed before it could record its end).
            step: the number of finished steps.
            steps: the number of steps planned, or None if that is not yet known.
            pid: the process that holds the run's lock, or None if none does.
            message: more about the state, such as why the run failed. May be empty.
            processes: for each process, its "role", "label" and "pid", what it is "doing", and for how many "seconds".
            features: for each part of the fast path, by name, whether it is "on" and if not "why".
            early_stop: None, or its "patience", the evaluations "without_best", and the "best_step".
            fork: None, or the "run" and the "step" that this one was forked from.
            incidents: for each kind of incident, the "file" that describes it and a "count" of the times it was seen.
        """
        return status.read(self.path)

    def episodes(self, step: int, *, held_out: bool = False) -> list[Episode]:
        """Return the scored episodes of one step, group by group.

        Once the journal outgrows `checkpoint.journal_gb`, old steps are cut down to one group, and later deleted.

        Args:
            step: the training step, from 1. With `held_out`, 0 is the evaluation of the starting model.
            held_out: return the episodes of the evaluation after that step instead.

        Raises:
            InputError: the run has no episodes of that step, or their file is damaged.
        """
        from headway.episode import episodes_of
        from headway.store.journal import DAMAGE, Journal

        journal = Journal(self.path)
        kept = journal.steps(held_out)
        if step not in kept:
            wanted = "held-out episodes" if held_out else "episodes"
            has = f"It has steps {kept[0]} to {kept[-1]}" if kept else "It has none"
            raise InputError(f"{self.path} has no {wanted} of step {step}. {has}.")
        try:
            groups = journal.groups(step, held_out)
        except DAMAGE as error:
            raise InputError(f"{journal.path(step, held_out)} is damaged: {summarize(error)}") from None
        return [episode for number, group in enumerate(groups) for episode in episodes_of(group, number)]

    def table(self, steps: int | Iterable[int] | None = None, *, held_out: bool = False, data: Any = None) -> pa.Table:
        """Return the journal as a pyarrow Table, with a row for each episode.

        It has `step`, `group`, `prompt`, `text`, `reward`, `rewards/<name>`, `failure`, `finish`, `length` and more,
        and then the columns of the prompt's row. One of those whose name is taken becomes `data/<name>`, and one whose
        values have no common type holds JSON. A warning says if steps are thinned, missing or damaged.

        Args:
            steps: a step, or several, such as `range(10, 20)`. Default: all.
            held_out: return the episodes of the evaluations instead.
            data: where these episodes' data is now. Steps that headway 0.1.0 wrote take their rows' columns from it.

        Raises:
            InputError: the run has none of these steps, or `data` is not the run's data.
        """
        from headway.data import episode_table

        table, problems = episode_table.read(self._folder, steps, held_out=held_out, data=data)
        for problem in problems:
            warnings.warn(problem, stacklevel=2)
        return table
