"""How long a run's held-out score has gone without a new best. Only metrics.jsonl decides, so a resume agrees."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from headway.events import Metrics
from headway.store.metrics import merit


@dataclass(slots=True)
class Plateau:
    """Counts the evaluations since the best one. That of the starting model, at step 0, is the first to beat."""

    evaluations: int = 0  # in a row, with no new best. A tie is no new best
    best_step: int | None = None  # of a tie the latest, as `--checkpoint best` chooses
    _best_score: float = 0.0

    def note(self, lines: Iterable[Metrics]) -> None:
        """Take in the next lines of metrics.jsonl."""
        for line in lines:
            score = merit(line)
            if score is None:
                continue
            is_new_best = self.best_step is None or score > self._best_score
            self.evaluations = 0 if is_new_best else self.evaluations + 1
            if is_new_best or score == self._best_score:
                self.best_step = line["step"]
                self._best_score = score
