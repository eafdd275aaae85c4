"""The trackers' own clients, each behind the same interface, with their telemetry and probes of the machine off."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import tomli_w

from headway.trackers.interface import Client, Opening, Samples, as_markdown
from headway.trackers.mlflow_client import MLflow
from headway.utils.text import fenced


class WeightsAndBiases(Client):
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


class TensorBoard(Client):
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
            self._writer.add_text("samples", as_markdown(samples), step)
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()


class SwanLab(Client):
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
    "mlflow": MLflow,
}
