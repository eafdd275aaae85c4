"""What passes between the controller and a user-code worker. Only plain data comes back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headway.config.functions import Function
from headway.model_ref import ModelRef
from headway.utils.text import scrub, shorten

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
LARGEST_REWARD = 3e38  # anything larger is infinite in float32
Address = tuple[str, int]  # a host and a port


@dataclass(frozen=True, slots=True, kw_only=True)
class RewardModelSpec:
    model: ModelRef
    tokenizer: ModelRef
    label: int | str | None
    logit: bool
    device: str
    batch_size: int
    trust_remote_code: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class DialectSpec:
    """A reward function in a peer's dialect."""

    function: Function
    dialect: str
    args: Mapping[str, Any]
    tokenizer: ModelRef
    trust_remote_code: bool


@dataclass(frozen=True, slots=True)
class RewardSpec:
    """A reward function with TRL's signature, or a factory that makes one from `args`."""

    function: Function
    args: Mapping[str, Any]


Spec = Function | RewardSpec | DialectSpec | RewardModelSpec


@dataclass(frozen=True, slots=True)
class WithFiles:
    """A request or an answer, with the pinned source files that the other side has not seen yet."""

    message: Any
    files: Mapping[str, bytes]


@dataclass(frozen=True, slots=True)
class Setup:
    """Load these. The answer is a Signature for each name, or a Failure."""

    functions: Mapping[str, Spec]
    search_path: list[str]
    began: float = 0.0  # the wall-clock time at which the run first read its code
    environments: Mapping[str, Function] = field(default_factory=dict)  # loaded only if a reward takes their instances


@dataclass(frozen=True, slots=True, kw_only=True)
class Signature:
    required: list[str]
    accepted: list[str] | None  # None if it takes any keyword
    by_position: bool = False  # whether it needs an argument that no keyword can give
    supplied: Sequence[str] = ()  # the keywords that a reward's dialect offers
    gets_columns: bool = True  # whether it offers the data's columns too
    used_args: Sequence[str] = ()  # those of a reward's `args` that went into making it
    fingerprint: str = ""
    format_1_fingerprint: str = ""

    def takes(self, name: str) -> bool:
        return self.accepted is None or name in self.accepted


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
    groups: list[int]
    columns: Mapping[str, list[Any]]
    args: Mapping[str, Any]
    state: TrainerState


@dataclass(frozen=True, slots=True)
class AdvantageCall:
    """The answer is Scores with one number for each reward, or a Failure."""

    name: str
    rewards: list[float]


Functions = Mapping[str, Callable[..., Any]]


class WorkerCall(ABC):
    """A request that carries itself out. If it raises, the answer is a Failure."""

    name: str

    @property
    def given(self) -> object:
        """The input that came from the model or the data."""
        return None

    @abstractmethod
    def run(self, functions: Functions) -> object: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    kind: str  # raised, malformed or not-finite; or what happened to the process
    what: str  # completes "The reward ..."
    evidence: Mapping[str, str] = field(default_factory=dict)
    pid: int = 0
    remote: bool = False  # whether a server is to blame
    address: Address | None = None  # that server's, if the user's code always needs it
    advice: str = ""  # if there is better than the usual for its kind

    def describe(self, who: str) -> str:
        """Return the line that is kept with a failed episode, such as `exact: raised KeyError: 'answer'`."""
        what = shorten(scrub(self.what), 500)
        return f"{who}: {what}" if what.startswith(self.kind) else f"{who}: {self.kind} ({what})"


Value = float | list[float] | Failure | None  # for one reply; a list has one number a token


@dataclass(frozen=True, slots=True, kw_only=True)
class Scores:
    values: list[Value]
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: Mapping[str, list[Any]] = field(default_factory=dict)
    warnings: Mapping[str, str] = field(default_factory=dict)  # by topic; each completes "The reward ..."
    connected: bool = False  # whether the call opened a network connection
