"""Progress in a notebook: one output that is redrawn in place."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping, Sequence
from html import escape

from headway.utils.text import safe

_REDRAW_SECONDS = 1.0
_WIDTH, _HEIGHT = 480, 72


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Cell:
    """The notebook output that shows a progress bar, the latest metrics, a reward curve and a sample completion."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython.display"].display({"text/plain": "starting"}, raw=True, display_id=True)
        self._drawn_at = 0.0

    @property
    def stale(self) -> bool:
        """Whether enough time has passed to draw again."""
        return time.monotonic() - self._drawn_at >= _REDRAW_SECONDS

    def draw(self, step: int, steps: int, line: str, rewards: Sequence[float], rows: Mapping[str, str]) -> None:
        """Replace the output. `line` is the metrics as text, and `rows` maps the labels of a table to their text."""
        self._drawn_at = time.monotonic()
        table = "".join(
            f'<tr><th style="text-align:left;opacity:.6">{label}</th>'
            f'<td style="text-align:left;white-space:pre-wrap"><code>{escape(safe(text))}</code></td></tr>'
            for label, text in rows.items()
        )
        bar = f'<progress value="{step}" max="{steps or 1}" style="width:{_WIDTH}px"></progress>'
        page = f"{bar}<div><b>{escape(line)}</b></div>{_curve(rewards)}<table>{table}</table>"
        self._handle.update({"text/html": page, "text/plain": line}, raw=True)


def _curve(rewards: Sequence[float]) -> str:
    if len(rewards) < 2:
        return ""
    low, high = min(rewards), max(rewards)
    span = (high - low) or 1
    pairs = []
    for index, reward in enumerate(rewards):
        x = _WIDTH * index / (len(rewards) - 1)
        y = 2 + (_HEIGHT - 4) * (high - reward) / span  # with a margin of 2 above and below
        pairs.append(f"{x:.0f},{y:.0f}")
    points = " ".join(pairs)
    line = f'<polyline points="{points}" fill="none" stroke="#2a78d6" stroke-width="2"/>'
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="recent rewards">{line}</svg>'
