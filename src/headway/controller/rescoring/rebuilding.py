"""Turn journalled groups back into the rollouts that the rewards got, and say what cannot be rebuilt."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from headway.config.command import Command
from headway.data.renderer import Decoded, Renderer, cut_at_stop
from headway.data.run_data import MissingDataError, RunData
from headway.errors import InputError
from headway.model_ref import ModelRef, ModelRefs, locate
from headway.rewards.calls import THOUGHT_ARGUMENTS
from headway.rewards.requests import RewardRequests
from headway.types import Failure, Group, Rollout, Task, last_reply

_WHERE = "Say where the data is with --data."
_OPENING = 32  # tokens before a turn, which show whether the template opened its thought


def tokenizer_of(command: Command) -> ModelRef:
    """Locate the run's tokenizer. Raises InputError."""
    config = command.config
    try:
        if config.tokenizer:
            return locate(config.tokenizer, "tokenizer", command.pinned)
        return locate(config.model, "model", command.pinned).with_tokenizer
    except InputError as error:
        raise InputError(f"These rewards need the run's tokenizer. {error} Say where it is with --model.") from None


class Rebuilder:
    """Gives each episode what the journal lacks. The data and the tokenizer are read only if they are needed."""

    def __init__(
        self, command: Command, rewards: Sequence[RewardRequests], data: RunData, warn: Callable[[str], None]
    ) -> None:
        self._command = command
        self._rewards = rewards
        self._data = data
        self._warn = warn
        self._checked: set[tuple[str, ...]] = set()
        self._wants_raw = any(each.reward.raw for each in rewards)
        self._wants_tags = any(map(_reads_tags, rewards))
        self._wants_thoughts = self._wants_tags or any(map(_reads_thoughts, rewards))

    def rollouts(self, group: Group, number: int, *, format_1: bool) -> list[Rollout]:
        """Return a group's rollouts. `number` is its place among those that were scored together."""
        task = self.task(group.task, format_1=format_1)
        rollouts = []
        for completion, text, score in zip(group.completions, group.texts, group.scores, strict=True):
            rollout = Rollout(group=number, task=task, completion=completion, text=text, version=group.version)
            if score.failure and not score.parts:  # it was never played to its end, so no reward saw it
                rollouts.append(replace(rollout, failure=Failure(kind="", what=score.failure, remote=score.remote)))
            else:
                rollouts.append(self.again(rollout, format_1=format_1))
        return rollouts

    def task(self, task: Task, *, format_1: bool = False) -> Task:
        """Return the task with the columns that the rewards read. Raises InputError if one needs what is not there."""
        if format_1:
            task = self._with_all_columns(task)
        elif any(each.may_read(name) for each in self._rewards for name in task.inexact_columns):
            task = self._with_exact_columns(task)
        self._check(("prompt", *task.columns))
        return task

    def again(self, rollout: Rollout, *, format_1: bool = False) -> Rollout:
        """Return a stored rollout with the forms of its text and the history that the rewards read."""
        return self._with_history(self._with_texts(rollout, format_1))

    def _with_history(self, rollout: Rollout) -> Rollout:
        """Return an episode with turns as one: the rewards then get its messages, whatever its prompt is."""
        if not rollout.completion.messages:
            return rollout
        opening = rollout.task.messages
        system = self._command.config.system_prompt
        if system and opening[0]["role"] != "system":
            opening = [{"role": "system", "content": system}, *opening]
        return replace(rollout, history=opening + rollout.messages)

    def _with_all_columns(self, task: Task) -> Task:
        try:
            return self._data.restore(task)
        except MissingDataError as error:
            readers = [each.reward.title for each in self._rewards if _may_read_columns(each)]
            if readers or self._data.given is not None:
                needs = f"The reward {readers[0]} can read" if readers else "--data was given for"
                raise InputError(
                    f"{needs} the data's columns, which headway 0.1.0 did not journal. {error} {_WHERE}"
                ) from None
            return task

    def _with_exact_columns(self, task: Task) -> Task:
        """Take the columns from the data. Failing that, leave out those that the journal has only a description of."""
        try:
            return self._data.restore(task)
        except MissingDataError as error:
            exact = {name: value for name, value in task.columns.items() if name not in task.inexact_columns}
            names = ", ".join(task.inexact_columns)
            problem = f"The journal could not keep these columns as they were: {names}."
            needed = any(
                each.names(each.reward.columns.get(name, name)) or name in each.reward.columns
                for each in self._rewards
                for name in task.inexact_columns
            )
            if needed or self._data.given is not None:
                raise InputError(f"{problem} {error} {_WHERE}") from None
            self._warn(f"{problem} The data is not at hand either, so the rewards do not get them. {_WHERE}")
            return replace(task, columns=exact)

    def _check(self, columns: tuple[str, ...]) -> None:
        if columns not in self._checked:
            self._checked.add(columns)
            for each in self._rewards:
                for warning in each.check(columns, "the run's data"):
                    self._warn(warning)

    def _with_texts(self, rollout: Rollout, format_1: bool) -> Rollout:
        """Decode the other forms of a completion's text, if a reward reads them."""
        if self._wants_raw and not rollout.raw_text:
            rollout = replace(rollout, raw_text=self._renderer.raw_text(rollout.task, rollout.completion))
        has_thought = "reasoning_content" in last_reply(rollout.messages)
        lacks_tags = self._wants_tags and has_thought and not rollout.tagged_text
        if not (lacks_tags or (format_1 and self._wants_thoughts)):
            return rollout

        completion = rollout.completion
        if completion.messages is None:
            decoded = self._renderer.read(rollout.task, completion)
            completion = replace(completion, parts=decoded.parts)
        else:
            decoded = self._last_turn(rollout)
            if format_1 and decoded.parts:
                last = last_reply(completion.messages)
                messages = [each | decoded.parts.fields if each is last else each for each in completion.messages]
                completion = replace(completion, messages=messages)
        return replace(rollout, completion=completion, tagged_text=decoded.tagged_text)

    def _last_turn(self, rollout: Rollout) -> Decoded:
        """Decode the last turn of an episode, without any tool calls that it ends in."""
        renderer, completion = self._renderer, rollout.completion
        if not completion.turns:
            return Decoded(rollout.text)
        start = len(completion.ids) - completion.turns[-1]
        before = renderer.decode(np.concatenate([rollout.task.prompt_ids, completion.ids[:start]])[-_OPENING:].tolist())
        written = renderer.decode(completion.ids_without_eos[start:].tolist())
        written = cut_at_stop(written, self._command.config.sampling.stop)
        split = renderer.thought_format.split(written, before)
        message = last_reply(rollout.messages)
        if split and message.get("tool_calls"):
            hidden = renderer.thought_format.special  # then the message's content is only the answer
            written = (written[: split.thought_end] if hidden else "") + message["content"]
            split = renderer.thought_format.split(written, before)
        return renderer.with_parts(rollout.text, split)

    @functools.cached_property
    def _renderer(self) -> Renderer:
        command = self._command
        tokenizer = tokenizer_of(command)
        policy = locate(command.config.model, "model", command.pinned)
        return Renderer(command.config, ModelRefs(policy=policy, tokenizer=tokenizer))


def _may_read_columns(requests: RewardRequests) -> bool:
    signature, reward = requests.signature, requests.reward
    if signature.accepted is None or not signature.gets_columns or reward.columns:
        return True
    is_builtin = reward.use is not None and reward.use.spec.isidentifier()
    return not is_builtin and bool(set(signature.accepted) - {*signature.supplied, *reward.args})


def _reads_tags(requests: RewardRequests) -> bool:
    return requests.names("readings")


def _reads_thoughts(requests: RewardRequests) -> bool:
    return bool(requests.reward.args.get("answer_only")) or any(map(requests.names, THOUGHT_ARGUMENTS))
