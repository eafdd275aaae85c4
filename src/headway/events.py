"""The messages between a process and its parent: the job that goes down, and the reports that come up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headway.utils.progress import Pace

Metrics = dict[str, Any]  # one line of metrics.jsonl

CEILING = 12 * 3600.0  # the default of deadlines.ceiling, in seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Patience:
    """How long a process may go without progress, in seconds, and how often it may be restarted in a row."""

    stall: float
    startup: float
    restarts: int
    ceiling: float = CEILING  # for one piece of work, whatever progress it shows


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """The work that the caller hands down. The keeper never unpickles `command`, so it imports nothing heavy."""

    command: bytes
    folder: Path | None  # where status, logs and incidents go, if anywhere
    patience: Patience
    trains: bool = False  # whether its outcome becomes the run's status
    secrets: frozenset[str] = field(default=frozenset(), repr=False)  # to be hidden in whatever is shown or logged
    handovers: Mapping[str, Any] = field(default_factory=dict)  # from the processes that this one replaces
    restarted: bool = False


@dataclass(frozen=True, slots=True)
class ProcessState:
    """What one process is doing, and since when, as `headway status` shows it."""

    role: str
    pid: int
    doing: str
    since: float  # wall-clock time
    label: str = ""  # its rank or machine


@dataclass(frozen=True, slots=True)
class ProgressReport:
    """Says that a process is making progress. The thread that does the work sends it, so it stops with the work."""

    doing: str
    pace: Pace = Pace.STEADY
    since: float | None = None
    below: tuple[ProcessState, ...] = ()  # the processes that the sender supervises


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Says how far a rank has got, which shows who waits for whom, and who is silent.

    A side thread sends it, so it proves no progress.
    """

    collectives: int  # entered so far


@dataclass(frozen=True, slots=True)
class Answer:
    """A worker's reply to the one request that it has."""

    value: Any


@dataclass(frozen=True, slots=True)
class Secret:
    """A secret that a worker has come by, as when a reward loads a .env file. Its parent must hide it too."""

    value: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Notice:
    """A line of text to show to the user."""

    text: str
    warning: bool = False


@dataclass(frozen=True, slots=True)
class Started:
    """Every check has passed and the model is loaded."""

    step: int
    steps: int


@dataclass(frozen=True, slots=True, kw_only=True)
class StepDone:
    """A training step has finished. It carries the step's metrics, and one prompt and completion to display."""

    metrics: Metrics
    steps: int
    prompt: str = ""
    reply: str = ""


@dataclass(frozen=True, slots=True)
class Handover:
    """Something that the sender's replacement should be told."""

    name: str
    value: object


@dataclass(frozen=True, slots=True)
class Question:
    """What the controller asks of the caller, which holds the terminal and the user's own objects."""

    key: str  # unique, so that an answer to a controller that has been replaced is not taken for another
    body: object  # its type says who answers it


@dataclass(frozen=True, slots=True)
class Response:
    """The caller's answer to a Question, or why it has none."""

    key: str
    value: Any = None
    refusal: Outcome | None = None


@dataclass(frozen=True, slots=True)
class CallbackNames:
    """The `details` of a `train` command that has callbacks. The functions themselves stay in the caller."""

    names: tuple[str, ...]
    pid: int  # the caller's


@dataclass(frozen=True, slots=True)
class CallCallback:
    """The body of a Question: give this callback this step. The answer is whether it has asked to stop."""

    name: str
    metrics: Metrics


@dataclass(frozen=True, slots=True)
class Finish:
    """Asks the controller to make the step under way the run's last."""


@dataclass(frozen=True, slots=True)
class Stop:
    """Asks a process to stop, because of this signal."""

    signal: int


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a process's job ended. It is the last message that the process sends."""

    exit_code: int
    message: str = ""
    result: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    """One fault, with all that a user needs to fix its cause. Those of one kind share a file."""

    kind: str
    summary: str  # who, doing what, for how long
    action: str  # what was done
    advice: str  # what to try
    evidence: Mapping[str, str] = field(default_factory=dict)  # heading: verbatim text
    step: int | None = None  # the step that it is about, if not the one under way
