"""Progress in a notebook: one output that is redrawn in place."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from html import escape

from headway.report.figures import Row
from headway.utils.text import safe

_REDRAW_SECONDS = 1.0
_WIDTH, _HEIGHT = 480, 72
_SMALL = (160, 18)  # a curve in a row of the table


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Cell:
    """The notebook output that shows a progress bar, the latest metrics, their curves and a sample completion."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython.display"].display({"text/plain": "starting"}, raw=True, display_id=True)
        self._drawn_at = 0.0

    @property
    def stale(self) -> bool:
        """Whether enough time has passed to draw again."""
        return time.monotonic() - self._drawn_at >= _REDRAW_SECONDS

    def draw(self, step: int, steps: int, line: str, lead: Row | None, rows: Sequence[Row]) -> None:
        """Replace the output. `line` is the metrics as text, `lead` gets the large curve, and `rows` a table."""
        self._drawn_at = time.monotonic()
        table = "".join(
            f'<tr><th style="text-align:left;opacity:.6">{escape(safe(row.label))}</th>'
            f'<td style="text-align:left;white-space:pre-wrap"><code>{escape(safe(row.text))}</code> '
            f"{_curve(row, *_SMALL)}</td></tr>"
            for row in rows
        )
        bar = f'<progress value="{step}" max="{steps or 1}" style="width:{_WIDTH}px"></progress>'
        curve = _curve(lead, _WIDTH, _HEIGHT) if lead else ""
        page = f"{bar}<div><b>{escape(line)}</b></div>{curve}<table>{table}</table>"
        self._handle.update({"text/html": page, "text/plain": line}, raw=True)


def _curve(row: Row, width: int, height: int) -> str:
    values = row.curve
    if len(values) < 2:
        return ""
    low, high = min(values), max(values)
    span = (high - low) or 1
    pairs = []
    for index, value in enumerate(values):
        x = width * index / (len(values) - 1)
        y = 2 + (height - 4) * (high - value) / span  # with a margin of 2 above and below
        pairs.append(f"{x:.0f},{y:.0f}")
    points = " ".join(pairs)
    line = f'<polyline points="{points}" fill="none" stroke="#2a78d6" stroke-width="2"/>'
    label = f"recent {escape(safe(row.label))}"
    return f'<svg width="{width}" height="{height}" role="img" aria-label="{label}">{line}</svg>'
