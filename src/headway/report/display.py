"""Progress as it happens: a live panel on a terminal or in a notebook, plain lines anywhere else."""

from __future__ import annotations

import time
from collections import deque
from statistics import median
from typing import Any, TextIO, cast

from headway.events import Metrics, Notice, ProgressReport, Started, StepDone
from headway.report import notebook
from headway.report.writer import NonBlockingWriter
from headway.utils.text import duration, safe

_QUIET_SECONDS = 60.0  # after which plain output says what is being waited for
_SPARKS = "▁▂▃▄▅▆▇█"
_SHOWN = {
    "reward": ".3f",
    "eval_reward": ".3f",
    "eval_win_rate": ".2f",
    "loss": ".4f",
    "kl": ".4f",
    "length_mean": ".0f",
}


class Display:
    def __init__(self, stream: TextIO | None, *, quiet: bool = False) -> None:
        """quiet: show only warnings."""
        self._outlet, self._quiet = NonBlockingWriter(stream), quiet
        self._step, self._steps, self._latest = 0, 0, StepDone(metrics={}, steps=0)
        self._seconds, self._rewards = deque[float](maxlen=10), deque[float](maxlen=40)
        self._doing, self._since, self._printed_at = "starting", time.time(), time.monotonic()
        self._live: Any = None
        self._cell = notebook.Cell() if notebook.in_notebook() and not quiet else None
        if self._outlet.isatty() and not quiet:
            from rich.console import Console
            from rich.live import Live

            console = Console(file=cast(TextIO, self._outlet))
            if not console.is_dumb_terminal:
                self._live = Live(
                    console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
                )
                self._live.start()
                console.show_cursor()  # a process that is killed could not bring it back

    def hear(self, message: object) -> None:
        if isinstance(message, Notice):
            self.say(f"warning: {message.text}" if message.warning else message.text, warning=message.warning)
        elif isinstance(message, Started):
            self._step, self._steps = message.step, message.steps
        elif isinstance(message, StepDone):
            self._note(message)
            if not (self._live or self._cell) or "eval_reward" in message.metrics or self._step == self._steps:
                self.say(self._line(message.metrics))
        elif isinstance(message, ProgressReport):
            for process in message.below:
                if process.role == "controller":
                    self._doing, self._since = process.doing, process.since
            if self._cell:
                self._draw_cell(self._cell, last=False)
            elif self._live and not self._outlet.busy:
                self._live.update(self._panel(), refresh=True)
            elif not self._live and time.monotonic() - self._printed_at > _QUIET_SECONDS:
                self.say(self._waiting())

    def say(self, text: str, *, warning: bool = False) -> None:
        self._printed_at = time.monotonic()
        if self._live:
            self._live.console.print(
                safe(text), style="yellow" * warning, markup=False, highlight=False, emoji=False, soft_wrap=True
            )
        elif warning or not self._quiet:
            self._outlet.write(f"{safe(text)}\n")

    def close(self, last_words: str = "") -> None:
        if self._cell:
            self._draw_cell(self._cell, last=True)
        if self._live:
            self._live.stop()
            self._live = None
        if last_words:
            self.say(last_words)
        self._outlet.finish()

    def _note(self, done: StepDone) -> None:
        self._latest, self._step, self._steps = done, done.metrics["step"], done.steps
        for history, name in ((self._seconds, "seconds"), (self._rewards, "reward")):
            if done.metrics.get(name) is not None:
                history.append(done.metrics[name])

    def _line(self, metrics: Metrics) -> str:
        parts = [f"step {self._step}/{self._steps}"]
        parts += [f"{name} {metrics[name]:{form}}" for name, form in _SHOWN.items() if metrics.get(name) is not None]
        if failed := metrics.get("failed_episodes"):
            parts.append(f"{failed} failed")
        if seconds := metrics.get("seconds"):
            parts += [f"{duration(seconds)}/step", f"{metrics['completion_tokens'] / seconds:.0f} tokens/s"]
        if self._seconds and self._step < self._steps:
            parts.append(f"{duration(median(self._seconds) * (self._steps - self._step))} left")
        return "  ".join(parts)

    def _waiting(self) -> str:
        return f"{self._doing} ({duration(max(0.0, time.time() - self._since))})"

    def _draw_cell(self, cell: notebook.Cell, *, last: bool) -> None:
        if last or cell.stale:
            rows = {"prompt": self._latest.prompt, "reply": self._latest.reply, "now": "" if last else self._waiting()}
            line = self._line(self._latest.metrics) if self._steps else ""
            cell.draw(self._step, self._steps, line, self._rewards, {name: x for name, x in rows.items() if x})

    def _panel(self) -> object:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        def row(label: str, text: str, style: str = "") -> Text:
            return Text.assemble(
                (f"{label:8}", "dim"), (safe(" ".join(text.split())), style), no_wrap=True, overflow="ellipsis"
            )

        rows: list[Any] = []
        if self._steps:
            bar = Group(ProgressBar(self._steps, self._step), Text())
            rows += [bar, Text(self._line(self._latest.metrics), "bold")]
        if self._rewards:
            low, span = min(self._rewards), (max(self._rewards) - min(self._rewards)) or 1
            rows.append(row("reward", "".join(_SPARKS[round(7 * (x - low) / span)] for x in self._rewards), "green"))
        if self._latest.prompt:
            rows += [row("prompt", self._latest.prompt), row("reply", self._latest.reply, "cyan")]
        return Group(*rows, row("now", self._waiting()))
