"""Feed a run from an iterator that lives in the caller."""

from __future__ import annotations

from typing import Any

from headway.runtime.supervision.caller import Answers


def kept_here(settings: dict[str, Any]) -> tuple[dict[str, Any], Answers]:
    """Return the settings as they can be sent to the controller, and what answers its requests for rows."""
    return settings, {}
