"""What every tracker's client is given, and what it must do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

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

    def last_step(self) -> int | None:
        """Return the newest step that the tracker has (-1 for none), or None if it cannot say."""
        return None


def as_markdown(samples: Samples) -> str:
    """Return a group's prompt, and each completion under its reward."""
    prompt = samples[0][0]
    completions = [f"reward {reward}\n\n{fenced(completion)}" for _, completion, reward in samples]
    return "\n\n".join([fenced(prompt), *completions])
