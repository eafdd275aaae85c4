"""What flows round the loop: tasks, replies, episodes and groups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Flags = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
Prompt = str | list[dict[str, Any]]
Finish = Literal["eos", "stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Task:
    """One row of the data, ready to be sampled."""

    row: int
    prompt: Prompt
    prompt_ids: Ids
    columns: Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Reply:
    """Everything after the prompt, as the sampler saw it. Index i is the same token in all three arrays."""

    ids: Ids
    sampled: Flags  # True where the policy chose the token
    logprobs: Floats  # over the whole vocabulary, at the sampling temperature; 0 where not sampled
    finish: Finish

    def __post_init__(self) -> None:
        ids, flags, logprobs = len(self.ids), len(self.sampled), len(self.logprobs)
        if not ids == flags == logprobs:
            raise ValueError(f"Reply has {ids} tokens, {flags} flags and {logprobs} log-probs. Give one per token.")


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Score:
    """What the rewards made of one reply."""

    total: float | None  # None if a reward failed, or none applied
    parts: Mapping[str, float | None] = field(default_factory=dict)  # unweighted, by reward name
    per_token: Floats | None = None  # the share of the total that belongs to particular sampled tokens
    failure: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)  # what the rewards gave to log_extra


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Episode:
    """One scored rollout. `token_ids`, `trained` and `sampler_logprobs` have one entry a token, prompt included."""

    group: int
    text: str
    version: int  # steps finished by the weights that sampled it
    _task: Task = field(repr=False)
    _reply: Reply = field(repr=False)
    _score: Score

    @property
    def prompt(self) -> Prompt:
        return self._task.prompt

    @property
    def row(self) -> int:
        """The prompt's place in the data, from 0."""
        return self._task.row

    @property
    def reward(self) -> float | None:
        return self._score.total

    @property
    def rewards(self) -> dict[str, float | None]:
        return dict(self._score.parts)

    @property
    def failure(self) -> str | None:
        return self._score.failure

    @property
    def extras(self) -> dict[str, Any]:
        return dict(self._score.extras)

    @property
    def finish(self) -> Finish:
        return self._reply.finish

    @property
    def token_ids(self) -> list[int]:
        return [*self._task.prompt_ids.tolist(), *self._reply.ids.tolist()]

    @property
    def trained(self) -> list[bool]:
        return [False] * len(self._task.prompt_ids) + [*self._reply.sampled.tolist()]

    @property
    def sampler_logprobs(self) -> list[float]:
        return [0.0] * len(self._task.prompt_ids) + [*self._reply.logprobs.tolist()]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Group:
    """The scored replies to one task. Index i is the same episode in all three lists."""

    task: Task
    replies: list[Reply]
    texts: list[str]
    scores: list[Score]
    version: int
    used: bool = True  # False if the step sampled another group in its place

    @property
    def tied(self) -> bool:
        """Whether no reply scored better than another."""
        return len({score.total for score in self.scores} - {None}) <= 1

    @property
    def failed(self) -> int:
        return sum(score.failure is not None for score in self.scores)

    def episodes(self, number: int) -> list[Episode]:
        return [
            Episode(group=number, text=text, version=self.version, _task=self.task, _reply=reply, _score=score)
            for reply, text, score in zip(self.replies, self.texts, self.scores, strict=True)
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class Position:
    """Where a run is in its data."""

    drawn: int = 0  # rows taken so far, over all epochs
    strikes: Mapping[str, int] = field(default_factory=dict)  # by row: episodes failed since its last success
    code: str = ""  # the reward code under which they failed


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The settings that a step was sampled under, so that a replay learns the same even if they have changed."""

    step: int
    lr: float
    critic_lr: float
    max_new_tokens: int
    position: Position  # after this step
    metrics: Mapping[str, float]  # what only sampling and scoring could measure


@dataclass(frozen=True, slots=True, eq=False)
class Round:
    """One step's entry in the journal."""

    plan: Plan
    groups: list[Group]
