"""The settings that end a run before its last step."""

from __future__ import annotations

from headway.config.schema import Count, Table


class EarlyStop(Table):
    """End the run when the held-out score stops rising."""

    patience: Count = 3
    """Evaluations in a row without a new best. The score to beat at first is the starting model's."""
