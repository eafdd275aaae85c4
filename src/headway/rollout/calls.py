"""What passes between the controller and a user-code worker. Only plain data comes back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headway.core.functions import Function
from headway.core.sources import Source

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
LARGEST_REWARD = 3e38  # anything larger is infinite in float32


@dataclass(frozen=True, slots=True, kw_only=True)
class RewardModelSpec:
    model: Source
    tokenizer: Source
    label: int | str | None
    logit: bool
    device: str
    batch_size: int
    trust_remote_code: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ForeignSpec:
    """A reward function in a peer's dialect."""

    function: Function
    dialect: str
    args: Mapping[str, Any]
    tokenizer: Source
    trust_remote_code: bool


@dataclass(frozen=True, slots=True)
class Setup:
    """Load these. The answer is a Signature for each name, or a Failure."""

    functions: Mapping[str, Function | ForeignSpec | RewardModelSpec]
    search_path: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Signature:
    required: list[str]
    accepted: list[str] | None  # None if it takes any keyword
    fingerprint: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainerState:
    """The part of transformers' TrainerState that rewards use."""

    global_step: int  # steps finished
    max_steps: int
    epoch: float
    evaluating: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class RewardCall:
    """The answer is Scores or a Failure."""

    name: str
    prompts: list[Any]
    completions: list[Any]
    completion_ids: list[Any]  # arrays, which take an eighth of the room of lists
    prompt_ids: list[Any]
    finishes: list[str]
    columns: Mapping[str, list[Any]]
    args: Mapping[str, Any]
    state: TrainerState


@dataclass(frozen=True, slots=True)
class AdvantageCall:
    """The answer is Scores with one number for each reward, or a Failure."""

    name: str
    rewards: list[float]


Functions = Mapping[str, Callable[..., Any]]


class Errand(ABC):
    """A request that carries itself out. If it raises, the answer is a Failure."""

    name: str

    @abstractmethod
    def run(self, functions: Functions) -> object: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    kind: str  # raised, malformed or not-finite; or what happened to the process
    what: str  # completes "The reward ..."
    evidence: Mapping[str, str] = field(default_factory=dict)
    pid: int = 0
    remote: bool = False  # whether a server is to blame


Value = float | list[float] | Failure | None  # for one reply; a list has one number a token


@dataclass(frozen=True, slots=True, kw_only=True)
class Scores:
    values: list[Value]
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: Mapping[str, list[Any]] = field(default_factory=dict)
