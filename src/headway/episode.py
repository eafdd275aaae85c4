"""A scored rollout as users, the report and the judge read it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from headway.types import (
    Completion,
    Finish,
    Group,
    Message,
    Prompt,
    Score,
    Segment,
    Task,
    answer_of,
    last_reply,
    segment_spans,
)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Episode:
    """One scored rollout. `token_ids`, `trained` and `sampler_logprobs` have one entry a token, prompt included."""

    group: int
    text: str
    version: int  # steps finished by the weights that sampled it
    _task: Task = field(repr=False)
    _completion: Completion = field(repr=False)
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
        return self._completion.finish

    @property
    def messages(self) -> list[Message]:
        """The messages after the prompt, tool results included."""
        return self._completion.as_messages(self.text)

    @property
    def thought(self) -> str:
        """What the model thought before its last answer, without the markers. Empty if it wrote no thought."""
        return str(last_reply(self.messages).get("reasoning_content", ""))

    @property
    def answer(self) -> str:
        """The last reply without its thought. Empty if it was cut off while thinking."""
        return str(answer_of(last_reply(self.messages)))

    @property
    def token_ids(self) -> list[int]:
        return self._with_prompts(self._task.prompt_ids.tolist(), self._completion.ids)

    @property
    def trained(self) -> list[bool]:
        return self._with_prompts([False] * len(self._task.prompt_ids), self._completion.sampled)

    @property
    def sampler_logprobs(self) -> list[float]:
        return self._with_prompts([0.0] * len(self._task.prompt_ids), self._completion.logprobs)

    @property
    def sequences(self) -> list[Episode]:
        """This episode, cut where its history was forked or rewritten. Its own lists hold all these in a row."""
        completion = self._completion
        episodes = []
        for at, after_prompt in segment_spans(completion.segments, len(completion.ids)):
            segments = (Segment(at.stop - at.start, after_prompt),)
            own = replace(
                completion,
                ids=completion.ids[at],
                sampled=completion.sampled[at],
                logprobs=completion.logprobs[at],
                segments=segments,
            )
            episodes.append(replace(self, _completion=own))
        return episodes

    def _with_prompts(self, prompt: list[Any], values: NDArray[Any]) -> list[Any]:
        """Return the completion's per-token values, with the prompt's before each sequence that follows the prompt."""
        joined: list[Any] = []
        for span, after_prompt in segment_spans(self._completion.segments, len(values)):
            if after_prompt:
                joined += prompt
            joined += values[span].tolist()
        return joined


def episodes_of(group: Group, number: int) -> list[Episode]:
    """Return a group's episodes. `number` is its place in its step."""
    return [
        Episode(group=number, text=text, version=group.version, _task=group.task, _completion=completion, _score=score)
        for completion, text, score in zip(group.completions, group.texts, group.scores, strict=True)
    ]
