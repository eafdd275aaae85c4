"""Turn a row's own completion into the tokens that the model would have had to sample, for supervised training."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from headway import content
from headway.agents.chat import Chat
from headway.agents.messages import with_objects
from headway.agents.parsing import Schema
from headway.agents.replies import Render, Reply, reply_of
from headway.config.config import Config
from headway.data import messages as chat_messages
from headway.data.renderer import Renderer, TemplateError, UnusablePromptError
from headway.data.rows import Rows
from headway.errors import InputError
from headway.model_ref import ModelRefs
from headway.picture import Picture, Pictures, between, shifted
from headway.types import Completion, Message, Segment, Task, as_messages

_LEFT_CONTEXT = 256  # characters before a piece of text that may affect how it is tokenized


class DemonstrationRenderer(Renderer):
    """A Renderer whose tasks also have their row's completion, in which only the assistant's tokens are trained."""

    def __init__(
        self,
        config: Config,
        models: ModelRefs,
        first_with_pictures: str | None,
        tools_for: Callable[[Task], list[Schema]],
    ) -> None:
        """`tools_for` gives the tools that the settings offer, for a row that has no `tools` of its own."""
        super().__init__(config, models, first_with_pictures)
        self._tools_for = tools_for

    @property
    def too_long(self) -> str:
        return f"{super().too_long}, and rows over {self.context} with their completion"

    def task(self, rows: Rows, index: int) -> Task | None:
        task = super().task(rows, index)
        if task is None or task.columns.get(self._config.completion_column) is None:
            return task
        where = rows.where(index)
        try:
            task = self.with_demonstration(task, where)
        except (TemplateError, ValueError) as error:
            raise UnusablePromptError(f"{where} cannot be learned from. {str(error).rstrip('.')}.") from None
        return self._within_context(task, where)

    def with_demonstration(self, task: Task, where: str) -> Task:
        """Return the task with its row's completion as tokens. Raises TemplateError or ValueError."""
        given = task.columns[self._config.completion_column]
        if isinstance(task.prompt, str) and not self.text_is_chat:
            if isinstance(given, list):
                raise ValueError("Its prompt is text and its completion is messages. Set chat = true")
            eos = self.tokenizer.eos_token or ""
            ids = self._following(task.prompt, str(given).removesuffix(eos) + eos)
            return replace(task, demonstration=self._completion(ids, [True] * len(ids)))

        said = given if isinstance(given, list) else [{"role": "assistant", "content": str(given)}]
        said = [with_objects(_without_nulls(message)) for message in as_messages(chat_messages.as_text(said))]
        history = [with_objects(_without_nulls(message)) for message in self.messages(task.shown)]
        tools = _row_tools(task) or self._tools_for(task)
        render = self._render_for([*history, *said], tools)
        replies = self._replies(render, history, said, where)
        pictures = content.pictures_in(history)
        if replies[0].prompt != self.render_prompt(self.messages(task.shown), where):
            prompt_ids, placed = self.encode_with(replies[0].prompt, pictures)
            task = replace(task, prompt_ids=np.array(prompt_ids, np.int32), pictures=placed)
        completion = self._tokenized(replies, pictures)
        has_turns = len(said) > 1 or said[0].get("tool_calls")
        return replace(task, demonstration=replace(completion, messages=said if has_turns else None))

    @functools.cached_property
    def _chat(self) -> Chat:
        return Chat(self, self._config.episodes)

    def _render_for(self, messages: list[Message], tools: list[Schema]) -> Render:
        """Return what renders this conversation. One with tools looks as it will in an episode."""
        if tools or any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            return lambda some, prompt: self._chat.render(some, tools, add_generation_prompt=prompt)
        return lambda some, prompt: self.apply_template(some, add_generation_prompt=prompt)

    def _replies(self, render: Render, history: list[Message], said: list[Message], where: str) -> list[Reply]:
        """Return each of the assistant's turns that is to be learned."""
        replies = []
        if history[-1]["role"] == said[0]["role"] == "assistant":  # the completion continues the prompt's last message
            begun = content.text_of(history[-1].get("content"))
            whole = said[0] | {"content": begun + (said[0].get("content") or "")}
            prompt = self.render_prompt(history, where)
            first = reply_of(self, render, history[:-1], whole)
            replies.append(Reply(prompt, (first.prompt + first.written).removeprefix(prompt)))
            if not (first.prompt + first.written).startswith(prompt):
                raise ValueError("The chat template does not let its completion continue the assistant's message")
            history, said = [*history[:-1], whole], said[1:]
        for place, message in enumerate(said):
            wanted = message.get("weight", 1) != 0 and message.get("loss") is not False  # OpenAI's and ms-swift's
            if message["role"] == "assistant" and wanted:
                replies.append(reply_of(self, render, [*history, *said[:place]], message))
        if not replies:
            raise ValueError("Every reply in it has `weight` 0 or `loss` false")
        return replies

    def _tokenized(self, replies: list[Reply], pictures: list[Picture]) -> Completion:
        """Lay the turns out as one sequence, and begin another wherever the template rewrites what came before."""
        ids: list[int] = []
        trained: list[bool] = []
        placed: Pictures = ()
        starts = [0]
        so_far = replies[0].prompt
        for prompt, written in replies:
            if prompt.startswith(so_far):
                read = self._following(so_far, prompt[len(so_far) :])
            else:
                read, own = self.encode_with(prompt, pictures)
                placed += shifted(own, len(ids))
                starts.append(len(ids))
            wrote = self._following(prompt, written)
            ids += read + wrote
            trained += [False] * len(read) + [True] * len(wrote)
            so_far = prompt + written
        lengths = np.diff([*starts, len(ids)]).tolist()
        segments = tuple(Segment(length, after_prompt=not number) for number, length in enumerate(lengths))
        return replace(self._completion(ids, trained), segments=segments if len(starts) > 1 else (), pictures=placed)

    def _following(self, before: str, text: str) -> list[int]:
        """Tokenize text where it stands, since a word's first token may differ at the start of a text.

        If a token would span the joint, the text is tokenized by itself: the model is given whole tokens of `before`.
        """
        left = self.encode(before[-_LEFT_CONTEXT:])
        joint = self.encode(before[-_LEFT_CONTEXT:] + text)
        return joint[len(left) :] if joint[: len(left)] == left else self.encode(text)

    def _completion(self, ids: list[int], trained: list[bool]) -> Completion:
        if max(ids, default=0) >= self.vocabulary:
            raise ValueError(f"It has token {max(ids)}, which the model lacks. Check `tokenizer`")
        logprobs = np.zeros(len(ids), np.float32)
        return Completion(
            ids=np.array(ids, np.int32), sampled=np.array(trained, np.bool_), logprobs=logprobs, finish="eos"
        )

    def _within_context(self, task: Task, where: str) -> Task | None:
        """Apply `long_prompts` to a row that the model cannot read whole. Truncating cuts its end, as TRL does."""
        completion = task.demonstration
        assert completion
        longest = longest_sequence(task)
        if longest <= self.context:
            return task
        if self._config.long_prompts == "error":
            raise InputError(
                f"{where} has {longest} tokens with its completion, and the model reads at most {self.context}. "
                'Set long_prompts to "skip" or "truncate".'
            )
        room = self.context - len(task.prompt_ids)
        end = min(room, completion.segments[0].length) if completion.segments else room
        if self._config.long_prompts == "skip" or end < 1:
            return None
        cut = self._completion(completion.ids[:end].tolist(), completion.sampled[:end].tolist())
        return replace(task, demonstration=replace(cut, finish="length", pictures=between(completion.pictures, 0, end)))


def longest_sequence(task: Task) -> int:
    """Return the most tokens that the model reads at once for a task, before anything is sampled."""
    completion = task.demonstration
    segments = (completion.segments or [Segment(len(completion.ids), True)]) if completion else [Segment(0, True)]
    return max(length + after_prompt * len(task.prompt_ids) for length, after_prompt in segments)


def _row_tools(task: Task) -> list[Schema]:
    """Return the schemas in a row's `tools` column, which may be JSON text. Raises ValueError."""
    given = task.columns.get("tools") or []
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            given = json.loads(given)
    tools = _without_nulls(given)
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError('Its "tools" is not a list of JSON schemas. Correct that column, or rename it')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _without_nulls(value: Any) -> Any:
    """Remove the keys that Parquet and `datasets` fill with None where another row has them."""
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    kept = {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return {"content": ""} | kept if "role" in value and "tool_calls" in kept else kept
