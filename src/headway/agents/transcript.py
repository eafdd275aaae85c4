"""One episode's turns. A turn is read back to the model as the very tokens that it sampled, wherever that is true to
the messages; where a history forks or is rewritten, a new sequence begins."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headway.agents.chat import Chat, assistant, calls_of
from headway.agents.parsing import Parsed, Schema
from headway.config.config import Config
from headway.data.loader import seed_of
from headway.data.renderer import cut_at_stop
from headway.protocol import GenerationRequest
from headway.types import Completion, Finish, Message, Segment, common_length

TurnSampler = Callable[[GenerationRequest], Awaitable[Completion]]
Parser = Callable[[str, list[Schema]], Awaitable[Parsed]]


class LimitError(Exception):
    """The episode has no room for another turn."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CompletedTurn:
    """A finished turn."""

    messages: list[Message]  # those before it
    tools: list[Schema]
    context_text: str
    context: list[int]
    parent: CompletedTurn | None  # the turn whose tokens the context begins with
    completion: Completion
    message: Message
    error: str | None  # if it made a call that could not be read

    @property
    def ids(self) -> list[int]:
        return [*self.context, *self.completion.ids.tolist()]

    @property
    def root(self) -> CompletedTurn:
        turn = self
        while turn.parent:
            turn = turn.parent
        return turn


class Transcript:
    def __init__(self, number: int, seed: int, chat: Chat, config: Config, sample: TurnSampler, parse: Parser) -> None:
        self.number, self._seed, self._chat, self._config = number, seed, chat, config
        self._sample, self._parse = sample, parse
        self.turns: list[CompletedTurn] = []
        self.cut_off = False  # by a bound on the episode
        self._begun = 0

    async def speak(
        self, messages: list[Message], tools: list[Schema], *, most: int | None = None, stop: Sequence[str] = ()
    ) -> CompletedTurn:
        """Sample the next message. Raises LimitError or TemplateError."""
        chat, sampling, most_turns = self._chat, self._config.sampling, self._config.episodes.max_turns
        text = chat.render(messages, tools)
        parent, context = self._context(messages, tools, text)
        if self._begun >= most_turns or len(context) >= chat.limit:
            self.cut_off = True
            raise LimitError(
                f"The episode has had its {most_turns} turns (episodes.max_turns)."
                if self._begun >= most_turns
                else f"The messages have {len(context)} tokens, and the limit is {chat.limit} (episodes.max_tokens)."
            )
        self._begun += 1
        starts = [turn.context for turn in (*self.turns[:1], *([parent.root] if parent else []))]
        prompt = next((start for start in starts if context[: len(start)] == start), context)
        turn = GenerationRequest(
            episode=self.number,
            prompt_ids=np.array(prompt, np.int32),
            earlier=context[len(prompt) :],
            seed=seed_of(self._seed, self._begun),
            max_new_tokens=min(sampling.max_new_tokens, most or sampling.max_new_tokens, chat.limit - len(context)),
            stop=[*sampling.stop, *stop],
        )
        number, completion = self._begun, await self._sample(turn)
        written = cut_at_stop(chat.renderer.decode(completion.ids_without_eos.tolist()), turn.stop)
        parsed = await self._parse(written, tools) if tools else Parsed(written)
        said = CompletedTurn(
            messages=list(messages),
            tools=tools,
            context_text=text,
            context=context,
            parent=parent,
            completion=completion,
            message=assistant(chat.plain(parsed.content), parsed.calls, number),
            error=parsed.error,
        )
        self.turns.append(said)
        return said

    @property
    def conversation(self) -> list[Message]:
        """The history as the last turn left it."""
        return [*self.turns[-1].messages, self.turns[-1].message] if self.turns else []

    def completion(self, prompt: list[int]) -> Completion:
        """Return all the sequences, without `prompt` where they begin with it. Each turn is trained exactly once."""
        chains: list[list[CompletedTurn]] = []
        for turn in self.turns:
            if (chain := next((chain for chain in chains if chain[-1] is turn.parent), None)) is None:
                chains.append(chain := [])
            chain.append(turn)
        ids, sampled, logprobs, segments = list[int](), list[bool](), list[float](), []
        for chain in chains:
            after_prompt = bool(prompt) and chain[0].context[: len(prompt)] == prompt
            start = done = len(prompt) * after_prompt
            for turn in chain:
                given = turn.context[done:]
                ids += given + turn.completion.ids.tolist()
                sampled += [False] * len(given) + [True] * len(turn.completion.ids)
                logprobs += [0.0] * len(given) + turn.completion.logprobs.tolist()
                done = len(turn.ids)
            segments.append(Segment(done - start, after_prompt))
        finish: Finish = "length" if self.cut_off else self.turns[-1].completion.finish if self.turns else "stop"
        return Completion(
            ids=np.array(ids, np.int32),
            sampled=np.array(sampled, np.bool_),
            logprobs=np.array(logprobs, np.float32),
            finish=finish,
            segments=tuple(segments),
            messages=self.conversation[common_length(self.turns[0].messages, self.conversation) :]
            if self.turns
            else [],
        )

    def _context(
        self, messages: list[Message], tools: list[Schema], text: str
    ) -> tuple[CompletedTurn | None, list[int]]:
        for turn in reversed(self.turns):
            if text.startswith(turn.context_text) and (rest := self._after(turn, messages, tools, text)) is not None:
                return turn, turn.ids + self._chat.renderer.encode(rest)
        return None, self._chat.renderer.encode(text)

    def _after(self, turn: CompletedTurn, messages: list[Message], tools: list[Schema], text: str) -> str | None:
        """Return the text that follows the turn, if `text` holds that turn, at most spelt differently."""
        chat, start, place = self._chat, len(turn.context_text), len(turn.messages)
        if len(messages) <= place or not _same(messages[place], turn.message):
            return None
        if text.startswith(sampled := chat.renderer.decode(turn.completion.ids.tolist()), start):
            return text[start + len(sampled) :]
        # A template lays out tool calls and white space in its own way. It must not have dropped any words.
        alone = chat.render(messages[: place + 1], tools, to_reply=False)
        at, end = max(((alone.rfind(end), end) for end in chat.ends), default=(-1, ""))
        kept = "".join(turn.message["content"].split()) in "".join(alone[start:].split())
        if turn.completion.finish == "stop" or at < start or not (kept and text.startswith(alone[: at + len(end)])):
            return None
        return text[at + len(end) * (turn.completion.finish == "eos") :]


def _same(a: Message, b: Message) -> bool:
    return a["role"] == b["role"] and str(a["content"]).strip() == b["content"].strip() and calls_of(a) == calls_of(b)
