"""Progress as it happens: a live panel on a terminal or in a notebook, plain lines anywhere else."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any, TextIO, cast

from headway.events import Notice, ProgressReport, Started, StepDone
from headway.report import notebook
from headway.report.figures import Figures, Row, has_evaluation
from headway.report.writer import NonBlockingWriter
from headway.utils.text import duration, safe

_QUIET_SECONDS = 60.0  # after which plain output says what is being waited for
_SPARKS = "▁▂▃▄▅▆▇█"
_LONGEST_LABEL = 24


class Display:
    """Shows a run's events as they arrive. Output to the stream never blocks, even if nobody reads it."""

    def __init__(self, stream: TextIO | None, *, quiet: bool = False) -> None:
        """With `quiet`, only warnings are shown."""
        self._writer = NonBlockingWriter(stream)
        self._quiet = quiet
        self._step = 0
        self._steps = 0
        self._latest = StepDone(metrics={}, steps=0)
        self._seconds = deque[float](maxlen=10)  # of recent steps, to estimate the time left
        self._figures = Figures()
        self._doing = "starting"
        self._since = time.time()
        self._printed_at = time.monotonic()
        self._live: Any = None  # rich's live panel, on a terminal
        self._cell = notebook.Cell() if notebook.in_notebook() and not quiet else None
        if self._writer.isatty() and not quiet:
            from rich.console import Console
            from rich.live import Live

            console = Console(file=cast(TextIO, self._writer))
            if not console.is_dumb_terminal:
                self._live = Live(
                    console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
                )
                self._live.start()
                console.show_cursor()  # a process that is killed could not bring it back

    def hear(self, message: object) -> None:
        """Update the display with an event from the run. Messages of other types are ignored."""
        if isinstance(message, Notice):
            text = f"warning: {message.text}" if message.warning else message.text
            self.say(text, warning=message.warning)
        elif isinstance(message, Started):
            self._step = message.step
            self._steps = message.steps
        elif isinstance(message, StepDone):
            self._note(message)
            has_panel = self._live or self._cell
            evaluated = has_evaluation(message.metrics)
            if not has_panel or evaluated or self._step == self._steps:
                self.say(self._line(each_reward=True))
            if evaluated:
                for row in self._figures.sets():
                    self.say(f"  {row.label}  {row.text}")
        elif isinstance(message, ProgressReport):
            self._show_progress(message)

    def say(self, text: str, *, warning: bool = False) -> None:
        """Print a line that stays, above the live panel if there is one."""
        self._printed_at = time.monotonic()
        if self._live:
            style = "yellow" if warning else ""
            self._live.console.print(
                safe(text), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
            )
        elif warning or not self._quiet:
            self._writer.write(f"{safe(text)}\n")

    def close(self, last_words: str = "") -> None:
        """Stop the live panel, print `last_words`, and wait briefly for the output to be written."""
        if self._cell:
            self._draw_cell(self._cell, last=True)
        if self._live:
            self._live.stop()
            self._live = None
        if last_words:
            self.say(last_words)
        self._writer.finish()

    def _show_progress(self, report: ProgressReport) -> None:
        for process in report.below:
            if process.role == "controller":
                self._doing = process.doing
                self._since = process.since
        if self._cell:
            self._draw_cell(self._cell, last=False)
        elif self._live:
            if not self._writer.busy:
                self._live.update(self._panel(), refresh=True)
        elif time.monotonic() - self._printed_at > _QUIET_SECONDS:
            self.say(self._waiting())

    def _note(self, done: StepDone) -> None:
        self._latest = done
        self._step = done.metrics["step"]
        self._steps = done.steps
        self._figures.note(done.metrics)
        if done.metrics.get("seconds") is not None:
            self._seconds.append(done.metrics["seconds"])

    def _line(self, *, each_reward: bool = False) -> str:
        metrics = self._latest.metrics
        parts = [f"step {self._step}/{self._steps}", *self._figures.summary(each_reward=each_reward)]
        if failed := metrics.get("failed_episodes"):
            parts.append(f"{failed} failed")
        if seconds := metrics.get("seconds"):
            parts.append(f"{duration(seconds)}/step")
            if tokens := metrics.get("completion_tokens"):
                parts.append(f"{tokens / seconds:.0f} tokens/s")
        if self._seconds and self._step < self._steps:
            seconds_left = median(self._seconds) * (self._steps - self._step)
            parts.append(f"{duration(seconds_left)} left")
        return "  ".join(parts)

    def _waiting(self) -> str:
        return f"{self._doing} ({duration(max(0.0, time.time() - self._since))})"

    def _rows(self, *, waiting: bool) -> list[Row]:
        """Return what a panel shows below the leading figure."""
        texts = {"prompt": self._latest.prompt, "reply": self._latest.reply, "now": self._waiting() if waiting else ""}
        return [*self._figures.rewards(), *self._figures.sets(), *(Row(*pair) for pair in texts.items() if pair[1])]

    def _draw_cell(self, cell: notebook.Cell, *, last: bool) -> None:
        if last or cell.stale:
            line = self._line() if self._steps else ""
            cell.draw(self._step, self._steps, line, self._figures.lead(), self._rows(waiting=not last))

    def _panel(self) -> object:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        lead = self._figures.lead()
        rows = [*([lead] if lead else []), *self._rows(waiting=True)]
        labels = [Text(_one_line(row.label), "dim") for row in rows]
        width = min(_LONGEST_LABEL, max(len("prompt"), *(label.cell_len for label in labels)))
        lines: list[Any] = []
        if self._steps:
            bar = Group(ProgressBar(self._steps, self._step), Text())
            lines += [bar, Text(self._line(), "bold")]
        for row, label in zip(rows, labels, strict=True):
            label.truncate(width, overflow="ellipsis", pad=True)
            line = Text.assemble(label, "  ", no_wrap=True, overflow="ellipsis")
            if row.curve:
                line.append(f"{row.text:>7} ").append(_sparkline(row.curve), "green")
            else:
                line.append(_one_line(row.text), "cyan" if row.label == "reply" else "")
            lines.append(line)
        return Group(*lines)


def _one_line(text: str) -> str:
    return safe(" ".join(text.split()))


def _sparkline(values: Sequence[float]) -> str:
    low = min(values)
    span = (max(values) - low) or 1
    tallest = len(_SPARKS) - 1
    return "".join(_SPARKS[round(tallest * (value - low) / span)] for value in values)
