"""What went wrong with a process, in words."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Literal

from headway.events import Incident
from headway.utils.text import duration, gigabytes, shorten

Kind = Literal["died", "frozen", "overdue", "endless", "memory", "unreachable"]
_MOST_ERROR_LINES = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Fault:
    """How a supervised process failed, with the evidence. Its properties put that into words for the user."""

    role: str
    pid: int
    kind: Kind
    doing: str
    seconds: float  # without progress
    exit_code: int | None = None  # negative for a signal
    oom_killed: bool = False
    stopped: bool = False
    memory: int = 0
    stack: str = ""
    output: str = ""
    label: str = ""
    peers: str = ""  # what the other ranks were doing

    @property
    def killed(self) -> bool:
        return self.exit_code == -signal.SIGKILL

    @property
    def from_outside(self) -> bool:
        return self.exit_code in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

    @property
    def self_inflicted(self) -> bool:
        """Whether the process crashed or hung through its own work, and not through a signal or its node."""
        if self.kind == "died":
            return self.exit_code is not None and not self.from_outside
        return self.kind in ("frozen", "overdue", "endless") and not self.stopped

    @property
    def happened(self) -> str:
        """What happened, as the words that follow the process's name: "exited with code 1", for example."""
        if self.kind == "frozen":
            cause = " (it was stopped by a signal)" if self.stopped else ""
            return f"made no progress for {self.seconds:.1f} s{cause}"
        if self.kind == "overdue":
            return f"did not finish in {self.seconds:.1f} s"
        if self.kind == "endless":
            return f"stayed busy for {duration(self.seconds)} without finishing"
        if self.kind == "unreachable":
            how = f"silent for {self.seconds:.1f} s" if self.seconds else "which hung up"
            return f"was lost with its node, {how},"
        if self.kind == "memory":
            return f"used {gigabytes(self.memory)} of memory"
        if self.oom_killed:
            return "was killed by the kernel for lack of memory (SIGKILL)"
        if self.exit_code is None:
            return "closed its channel"
        if self.exit_code < 0:
            return f"was killed by {signal_name(-self.exit_code)}"
        return f"exited with code {self.exit_code}"

    def __str__(self) -> str:
        exited_with_error = (self.exit_code or 0) > 0
        last = last_words(self.output) if exited_with_error else ""
        return f"The {who(self.role, self.label, self.pid)} {self.happened} while {self.doing}.{last}"

    @property
    def advice(self) -> str:
        if self.oom_killed:
            return "Free memory on this machine, raise the job's memory limit, or use a smaller model."
        if self.kind == "unreachable":
            return "Look at that machine, the network to it, and Ray's log there."
        if self.stopped:
            return "Something sent this one process SIGSTOP, or a debugger holds it. Suspend the whole job instead."
        if self.kind == "frozen":
            return "The stack shows where it stood. If that work is slow rather than stuck, raise deadlines.stall."
        if self.kind == "overdue":
            return "The stack shows where it stood. If that work really takes so long, raise deadlines.startup."
        if self.kind == "endless":
            return "The stack shows where it stood. If that work really takes so long, raise deadlines.ceiling."
        if self.from_outside:
            return "The signal came from outside: look for a memory monitor, a scheduler's limit, or someone's `kill`."
        return "Its last output shows where it failed."

    @property
    def evidence(self) -> dict[str, str]:
        return {"Stack": self.stack, "Last output": self.output, "The other ranks": self.peers}

    def incident(self, action: str) -> Incident:
        code = self.exit_code or 0
        kind = f"{self.role}-{self.kind}"
        if code < 0:
            kind += f"-{signal_name(-code)}"
        return Incident(kind=kind, summary=str(self), action=action, advice=self.advice, evidence=self.evidence)


class ChildLostError(Exception):
    """The process that was asked will never answer. It and all that it started are gone."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault


def who(role: str, label: str, pid: int) -> str:
    """Return a process's name for messages, such as "learner (rank 1, pid 8113)"."""
    return f"{role} ({label}, pid {pid})" if label else f"{role} (pid {pid})"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def last_words(output: str) -> str:
    """Return a sentence to append that quotes a process's last line, or nothing if it wrote none.

    A closing error is quoted whole, since pydantic's has several lines and ends with only a link.
    """
    lines = [line.strip() for line in output.strip().splitlines()[-_MOST_ERROR_LINES:]]
    errors = [number for number, line in enumerate(lines) if "Error: " in line]
    words = " ".join(lines[errors[-1] if errors else -1 :])
    return f" Its last words: {shorten(words, 400)}" if words else ""
