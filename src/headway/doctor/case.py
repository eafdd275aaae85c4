"""What is known of a job, and what is concluded."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from headway.stacks import meaning
from headway.stacks.meaning import Reading
from headway.stacks.read import Thread

Verdict = Literal[
    "diverged-collectives", "missing-rank", "weight-sync", "user-code-busy", "lost-producer", "unplaceable",
    "remote-silent", "transport", "stale-lock", "out-of-memory", "dead-process", "livelock", "healthy", "inconclusive",
]  # fmt: skip
Confidence = Literal["high", "medium", "low"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sign:
    """A line of a log that means something."""

    kind: str
    file: str
    line: int
    quote: str
    who: str  # the process that printed it, if its prefix or file says
    fields: dict[str, str]

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.quote}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Collective:
    rank: int
    group: str
    number: int
    operation: str
    size: str  # empty if unknown
    stuck: bool
    proof: str


@dataclass(kw_only=True)
class Process:
    name: str
    rank: int | None = None
    threads: list[Thread] = field(default_factory=list)
    earlier: list[Thread] | None = None  # these and all that follow are known only of a live process
    cpu: float = 0.0  # cores used between the two samples
    allocating: bool = False  # whether it touched fresh memory between them, which a wait that spins does not
    state: str = ""
    facts: list[str] = field(default_factory=list)
    connections: list[str] = field(default_factory=list)
    lock_holder: str = ""

    @functools.cached_property
    def reading(self) -> Reading | None:
        return meaning.of_process(self.threads)

    @functools.cached_property
    def before(self) -> Reading | None:
        return meaning.of_process(self.earlier or [])

    @property
    def unmoved(self) -> bool:
        """Whether two samples found it at the very same place."""
        return bool(self.reading and self.before and self.reading.thread.frames == self.before.thread.frames)

    def __str__(self) -> str:
        return f"{self.name}: {self.reading}" + " in both samples" * self.unmoved


@dataclass(kw_only=True)
class Case:
    signs: defaultdict[str, list[Sign]] = field(default_factory=lambda: defaultdict(list))  # by kind
    collectives: list[Collective] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)  # heard from at all
    world: int = 0  # the number of ranks, where something gives it
    frameworks: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # what could not be read
    partial: bool = False  # whether lines that matter may have been folded or passed over
    live: bool = False
    building: bool = False  # whether a compiler is running on this machine
    repeating: bool = False  # whether a watcher has seen output, and none of it new


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    confidence: Confidence
    summary: str
    suspects: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)


def ranks_named(ranks: list[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}"
