"""The trackers' own clients, each behind the same two calls, with their telemetry and probes of the machine off."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tomli_w

from headway.config.trackers import Tracker
from headway.utils.text import fenced

Samples = Sequence[tuple[str, str, float | None]]  # prompt, completion, reward


@dataclass(frozen=True, slots=True)
class Opening:
    """What a client needs to start a run at its tracker, or to resume one."""

    tracker: Tracker
    folder: Path
    id: str  # the same for every resume of a run
    name: str
    first_step: int  # anything that the tracker has from this step on is about to be sent again
    settings: dict[str, Any]


class Client(Protocol):
    """The interface to a tracker: `log` sends one step, and `finish` flushes and closes."""

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None: ...

    def finish(self) -> None: ...


class WeightsAndBiases:
    """Logs to Weights & Biases, with sample completions as a table."""

    def __init__(self, opening: Opening) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        tracker = opening.tracker
        self._table = wandb.Table
        quiet = wandb.Settings(
            console="off",
            silent=True,
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            id=opening.id,
            resume="allow",
            name=opening.name,
            project=tracker.project,
            entity=tracker.entity,
            mode="offline" if tracker.offline else None,
            dir=opening.folder,
            settings=quiet,
        )
        self._run.config.update(opening.settings, allow_val_change=True)

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        values: dict[str, Any] = dict(numbers)
        if samples:
            values["samples"] = self._table(["prompt", "reply", "reward"], data=[list(row) for row in samples])
        self._run.log(values, step=step, commit=True)

    def finish(self) -> None:
        self._run.finish()


class TensorBoard:
    """Writes TensorBoard event files with tensorboardX, with the settings and sample completions as text."""

    def __init__(self, opening: Opening) -> None:
        from tensorboardX import SummaryWriter

        # A file is named by the second in which it was opened, so a quick resume would otherwise replace the last.
        suffix = f".{os.getpid()}"
        self._writer = SummaryWriter(str(opening.folder), purge_step=opening.first_step, filename_suffix=suffix)
        self._writer.add_text("settings", fenced(tomli_w.dumps(opening.settings)), opening.first_step)

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        if samples:  # TensorBoard reads text as Markdown
            prompt = samples[0][0]
            completions = [f"reward {reward}\n\n{fenced(completion)}" for _, completion, reward in samples]
            self._writer.add_text("samples", "\n\n".join([fenced(prompt), *completions]), step)
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()


class SwanLab:
    """Logs to SwanLab, with sample completions as captioned text."""

    def __init__(self, opening: Opening) -> None:
        import swanlab

        tracker = opening.tracker
        self._text = swanlab.Text
        probes = dict.fromkeys(("hardware", "runtime", "requirements", "git", "monitor"), False)
        self._run = swanlab.init(
            id=opening.id,
            resume="allow",
            name=opening.name,
            project=tracker.project,
            workspace=tracker.entity,
            mode="offline" if tracker.offline else None,
            on_online_error="raise",  # or else it would go offline unnoticed
            log_dir=str(opening.folder),
            config=opening.settings,
            settings=swanlab.Settings(interactive=False, probe=probes, terminal={"proxy_type": "none"}),
        )

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        values: dict[str, Any] = dict(numbers)
        if samples:
            values["samples"] = [
                self._text(f"{prompt}\n\n{completion}", caption=f"reward {reward}")
                for prompt, completion, reward in samples
            ]
        self._run.log(values, step=step)

    def finish(self) -> None:
        self._run.finish()


OPENERS: dict[str, Callable[[Opening], Client]] = {
    "wandb": WeightsAndBiases,
    "tensorboard": TensorBoard,
    "swanlab": SwanLab,
}
