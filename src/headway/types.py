"""The data that passes through the training loop.

A `Task` is a prompt. The sampler answers it with `Completion`s, which the rewards read as `Rollout`s. Once each has its
`Score` they are a `Group`, and a step's groups are a `RolloutBatch`. The learner gets `TrainingSample`s.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway import content
from headway.picture import Pictures
from headway.utils.pickled_value import PickledValue
from headway.utils.text import scrub, shorten

Ids = NDArray[np.int32]
Flags = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
Address = tuple[str, int]  # a host and a port
Message = dict[str, Any]
Prompt = str | list[Message]
Finish = Literal["eos", "stop", "length"]


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_row_pictures(prompt: Prompt, row: Mapping[str, Any]) -> Prompt:
    """Return a text prompt as a message with its row's pictures, if that has any. Messages hold theirs already."""
    if isinstance(prompt, str) and (pictures := content.pictures_of_row(row)):
        return [{"role": "user", "content": content.at_tags(prompt, pictures)}]
    return prompt


def answer_of(message: Message) -> Any:
    """Return a message's content without its thought."""
    return message.get("answer_content", message.get("content"))


def thought_apart(message: Message) -> Message:
    """Return a message in the shape that the OpenAI API and chat templates know: only the answer is in `content`."""
    if "answer_content" not in message:
        return message
    apart = message | {"content": answer_of(message)}
    del apart["answer_content"]
    if not apart.get("reasoning_content"):
        apart.pop("reasoning_content", None)
    return apart


def last_reply(messages: Sequence[Message]) -> Message:
    """Return the model's last message. An episode that failed before its first turn gets an empty one."""
    replies = (message for message in reversed(messages) if message.get("role") == "assistant")
    return next(replies, {"role": "assistant", "content": ""})


def content_key(prompt_ids: Ids, pictures: Pictures = ()) -> bytes:
    """Return what identifies a prompt. Cached pages, kept prefills and the choice of a vLLM server all go by it."""
    return prompt_ids.tobytes() + "".join(placed.picture.key for placed in pictures).encode()


def common_length(a: Sequence[Any] | Ids, b: Sequence[Any] | Ids) -> int:
    """Return the length of the beginning that two sequences have in common."""
    if isinstance(a, np.ndarray):
        differs = np.flatnonzero(a[: len(b)] != b[: len(a)])
        return int(differs[0]) if len(differs) else min(len(a), len(b))
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Task:
    """One row of the data, ready to be sampled."""

    row: int
    prompt: Prompt
    prompt_ids: Ids
    columns: Mapping[str, Any]
    pictures: Pictures = ()  # among `prompt_ids`
    demonstration: Completion | None = None  # the row's own completion, in supervised training
    place: int | None = None  # in the run's order of prompts, if it was drawn for training
    eval_set: str | None = None  # the held-out set that it is from, if any
    inexact_columns: Sequence[str] = ()  # of a task from the journal: those that it could not keep as they were

    @property
    def shown(self) -> Prompt:
        """The prompt with all its pictures in it."""
        return with_row_pictures(self.prompt, self.columns)

    @property
    def messages(self) -> list[Message]:
        return as_messages(self.shown)


class Parts(NamedTuple):
    """The thought and the answer of a completion that has a thought, each without markers or special tokens."""

    thought: str
    answer: str

    @property
    def fields(self) -> Message:
        """What they add to a message. Its `content` is the completion's text, which may hold both."""
        return {"reasoning_content": self.thought, "answer_content": self.answer}


class Segment(NamedTuple):
    """A stretch of a completion that the model read as one sequence. An agent that rewrites its history has several."""

    length: int
    after_prompt: bool  # or else it stands alone, with a prompt of its own at its start


class VersionSpan(NamedTuple):
    """From `start` up to the next span, a completion's tokens were sampled by the weights of this version."""

    start: int
    version: int  # steps finished by those weights


def with_version(spans: tuple[VersionSpan, ...], start: int, version: int) -> tuple[VersionSpan, ...]:
    """Return the spans, with this version from `start` on. The first span always starts at 0."""
    if spans and spans[-1].version == version:
        return spans
    return (*spans, VersionSpan(start if spans else 0, version))


def segment_spans(segments: Sequence[Segment], tokens: int) -> Iterator[tuple[slice, bool]]:
    """Yield where each sequence lies in a completion of this many tokens, and whether it follows the prompt."""
    start = 0
    for length, after_prompt in segments or [Segment(tokens, True)]:
        yield slice(start, start + length), after_prompt
        start += length


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Completion:
    """Everything after the prompt, as the sampler saw it. Index i is the same token in all three arrays."""

    ids: Ids
    sampled: Flags  # True where the policy chose the token
    logprobs: Floats  # over the whole vocabulary, at the sampling temperature; 0 where not sampled
    finish: Finish
    segments: tuple[Segment, ...] = ()  # given unless all of it is one sequence after the prompt
    messages: list[Message] | None = None  # of an episode with turns
    pictures: Pictures = ()  # among `ids`, from tool results or an agent
    versions: tuple[VersionSpan, ...] = ()  # empty until the controller has noted them
    parts: Parts | None = None  # of a completion without turns, once it is decoded, if it has a thought
    teacher_logprobs: Floats | None = None  # laid out like `logprobs`, once a teacher has read it

    def __post_init__(self) -> None:
        ids, flags, logprobs = len(self.ids), len(self.sampled), len(self.logprobs)
        if not ids == flags == logprobs:
            raise ValueError(
                f"Completion has {ids} tokens, {flags} flags and {logprobs} log-probs. Give one per token."
            )

    @property
    def ids_without_eos(self) -> Ids:
        return self.ids[:-1] if self.finish == "eos" else self.ids

    def as_messages(self, text: str) -> list[Message]:
        """Return the messages after the prompt. `text` is what a completion without turns decodes to."""
        if self.messages is not None:
            return self.messages
        return [{"role": "assistant", "content": text, **(self.parts.fields if self.parts else {})}]

    @property
    def turns(self) -> list[int]:
        """The length of each run of sampled tokens."""
        edges = np.flatnonzero(np.diff(self.sampled, prepend=False, append=False))
        starts = edges[::2]
        ends = edges[1::2]
        return list((ends - starts).tolist())


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """Why the user's code gave no result for an episode."""

    kind: str  # raised, malformed or not-finite; or what happened to the process
    what: str  # completes "The reward ..."
    evidence: Mapping[str, str] = field(default_factory=dict)
    pid: int = 0
    remote: bool = False  # whether the prompt is excused: a server was down, or the code fails on good input too
    address: Address | None = None  # of the server that is down, if the user's code always needs it
    advice: str = ""  # if there is better than the usual for its kind

    def describe(self, who: str) -> str:
        """Return the line that is kept with a failed episode, such as `exact: raised KeyError: 'answer'`."""
        what = shorten(scrub(self.what), 500)
        return f"{who}: {what}" if what.startswith(self.kind) else f"{who}: {self.kind} ({what})"


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Rollout:
    """A completion with its prompt and its text, ready to be scored."""

    group: int  # its prompt's place among those sampled together
    task: Task
    completion: Completion
    text: str
    version: int = 0  # steps finished by the oldest weights that sampled any of it
    raw_text: str = ""  # with special tokens and what the template wrote of it, if a reward wants that
    tagged_text: str = ""  # if it has a thought: with that in <think> tags, whatever the model's own markers are

    # Only for an episode with turns:
    history: list[Message] | None = None  # the whole conversation, as its last turn left it
    own_reward: float | None = None  # from the agent or the environment
    environment: PickledValue | None = None
    bad_reply: str | None = None  # how the agent failed on what the model wrote
    failure: Failure | None = None  # if it could not be played to its end

    @property
    def messages(self) -> list[Message]:
        """The messages after the prompt."""
        return self.completion.as_messages(self.text)

    @property
    def conversation(self) -> list[Message]:
        """All the messages, the prompt's included."""
        return self.history or self.task.messages + self.messages

    def for_reward(self, *, raw: bool) -> str | list[Message]:
        """Return the completion as a reward function gets it: text for a text prompt, and otherwise messages."""
        if isinstance(self.task.prompt, str) and not self.history:
            return self.raw_text if raw else self.text
        if raw:
            return [*self.messages[:-1], self.messages[-1] | {"content": self.raw_text}]
        return self.messages


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Score:
    """The rewards of one rollout, or why it has none."""

    total: float | None  # None if a reward failed, or none applied
    parts: Mapping[str, float | None] = field(default_factory=dict)  # unweighted, by reward name
    per_token: Floats | None = None  # the share of the total that belongs to particular sampled tokens
    failure: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)  # what the rewards gave to log_extra
    remote: bool = False  # whether it failed through no fault of its prompt; see `Failure.remote`


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Group:
    """The scored completions of one task. Index i is the same episode in all three lists."""

    task: Task
    completions: list[Completion]
    texts: list[str]
    scores: list[Score]
    version: int  # steps finished by the oldest weights that sampled any of it
    used: bool = True  # False if it is not learned from, as when another group was sampled in its place

    @classmethod
    def joined(cls, parts: Sequence[Group]) -> Group:
        """Return groups of the same task as one."""
        return cls(
            task=parts[0].task,
            completions=[completion for part in parts for completion in part.completions],
            texts=[text for part in parts for text in part.texts],
            scores=[score for part in parts for score in part.scores],
            version=min(part.version for part in parts),
        )

    @property
    def tied(self) -> bool:
        """Whether no completion scored better than another."""
        return len({score.total for score in self.scores} - {None}) <= 1

    @property
    def failed(self) -> int:
        """The number of episodes that failed."""
        return sum(score.failure is not None for score in self.scores)


Logged = Mapping[str, Sequence[float]]
"""What was measured while scoring, by metric. Values under `logged/` are to be averaged, and the others added up."""


class ScoredGroup(NamedTuple):
    """A group that is not yet part of a step, with what it will add to that step's metrics."""

    group: Group
    logged: Logged


@dataclass(frozen=True, slots=True, kw_only=True)
class DataCursor:
    """Where a run is in its data. Every row up to `drawn` has been in a step, or was skipped."""

    drawn: int = 0  # rows taken so far, over all epochs
    ahead: Sequence[int] = ()  # later places that have been in a step too, having overtaken a slow group
    strikes: Mapping[str, int] = field(default_factory=dict)  # by row: episodes failed since its last success
    code: str = ""  # the reward code under which they failed


class SkippedPrompt(NamedTuple):
    """A prompt that the curriculum passed over, for the report."""

    row: int
    ending: str  # of its text
    pass_rate: float


@dataclass(frozen=True, slots=True, kw_only=True)
class StepMetadata:
    """The settings that a step was sampled under, so that a replay learns the same even if they have changed."""

    step: int
    lr: float
    critic_lr: float
    max_new_tokens: int
    position: DataCursor  # after this step
    metrics: Mapping[str, float]  # what only sampling and scoring could measure
    renormalised: bool = False  # whether its sampler's log-probs are from after top-p and its like
    importance_band: Sequence[float] | None = None  # given only if it was sampled under `max_lag`
    skipped: Sequence[SkippedPrompt] = ()  # the first few


@dataclass(frozen=True, slots=True, eq=False)
class RolloutBatch:
    """All that was sampled and scored for one step. It is that step's entry in the journal."""

    metadata: StepMetadata
    groups: list[Group]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class TrainingSample:
    """One completion as the learner gets it. It holds no reward: whatever is to be learned is in its advantages."""

    group: int  # samples of one group have the same prompt
    prompt_ids: Ids
    ids: Ids
    loss_mask: Flags  # for each of `ids`, whether it is trained on
    prompt_pictures: Pictures = ()
    pictures: Pictures = ()  # among `ids`
    segments: tuple[Segment, ...] = ()  # the controller cuts these apart, so a learner sees none
    weight: float = 0.0  # of each token's policy loss, with the whole update's denominator already in it
    stale: bool = False  # whether some of its tokens were sampled by weights older than the step's

    # These have one value for each trained token, and are None where the objective has no use for them.
    sampler_logprobs: Floats | None = None  # given only if they can be compared with the learner's
    old_logprobs: Floats | None = None  # the policy's, before the step's first update
    ref_logprobs: Floats | None = None
    teacher_logprobs: Floats | None = None
    old_values: Floats | None = None  # the critic's, before the step's first update
    advantages: Floats | None = None
    value_targets: Floats | None = None

    PER_TOKEN: ClassVar = (
        "sampler_logprobs", "old_logprobs", "ref_logprobs", "teacher_logprobs", "old_values", "advantages",
        "value_targets",
    )  # fmt: skip

    @classmethod
    def of(cls, group: int, task: Task, completion: Completion) -> TrainingSample:
        """Return a completion with all its sampled tokens to be trained, and no values for them yet."""
        return cls(
            group=group,
            prompt_ids=task.prompt_ids,
            prompt_pictures=task.pictures,
            ids=completion.ids,
            pictures=completion.pictures,
            loss_mask=completion.sampled,
            segments=completion.segments,
        )

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def prompt_key(self) -> bytes:
        return content_key(self.prompt_ids, self.prompt_pictures)


MicroBatch = list[TrainingSample]
"""One forward pass. The samples of a group are adjacent. An empty one only keeps a learner in step with the others."""
