"""Record one episode's turns as tokens.

In later turns the model reads an earlier turn as the very tokens that it sampled, as long as those still match the
messages. Where a history forks or is rewritten, a new sequence begins.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headway.agents.chat import Chat, assistant, calls_of
from headway.agents.parsing import Parsed, Schema
from headway.config.tables import Sampling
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
    """One turn of the model: the context that it read, the tokens that it sampled, and the message that they make."""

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
        """The first turn of the sequence that this turn continues."""
        turn = self
        while turn.parent:
            turn = turn.parent
        return turn


class Transcript:
    """Samples the turns of one episode, and joins them into the token sequences that are trained on."""

    def __init__(
        self, number: int, seed: int, chat: Chat, sampling: Sampling, sample: TurnSampler, parse: Parser
    ) -> None:
        self.number = number
        self._seed = seed
        self._chat = chat
        self._sampling = sampling
        self._sample = sample
        self._parse = parse
        self.turns: list[CompletedTurn] = []
        self.cut_off = False  # by a bound on the episode
        self._turns_begun = 0

    async def speak(
        self, messages: list[Message], tools: list[Schema], *, most: int | None = None, stop: Sequence[str] = ()
    ) -> CompletedTurn:
        """Sample the next message, of at most `most` tokens. Raises LimitError or TemplateError."""
        chat = self._chat
        sampling = self._sampling
        text = chat.render(messages, tools)
        parent, context = self._context(messages, tools, text)
        self._check_limits(context)
        self._turns_begun += 1
        number = self._turns_begun  # other turns may begin while this one is sampled

        prompt = self._prompt_of(context, parent)
        request = GenerationRequest(
            episode=self.number,
            prompt_ids=np.array(prompt, np.int32),
            earlier=context[len(prompt) :],
            seed=seed_of(self._seed, number),
            max_new_tokens=min(sampling.max_new_tokens, most or sampling.max_new_tokens, chat.limit - len(context)),
            stop=[*sampling.stop, *stop],
        )
        completion = await self._sample(request)

        written = cut_at_stop(chat.renderer.decode(completion.ids_without_eos.tolist()), request.stop)
        parsed = await self._parse(written, tools) if tools else Parsed(written)
        turn = CompletedTurn(
            messages=list(messages),
            tools=tools,
            context_text=text,
            context=context,
            parent=parent,
            completion=completion,
            message=assistant(chat.plain(parsed.content), parsed.calls, number),
            error=parsed.error,
        )
        self.turns.append(turn)
        return turn

    @property
    def conversation(self) -> list[Message]:
        """The history as the last turn left it."""
        return [*self.turns[-1].messages, self.turns[-1].message] if self.turns else []

    def completion(self, prompt: list[int]) -> Completion:
        """Return all the sequences, without `prompt` where they begin with it. Each turn is trained exactly once."""
        ids: list[int] = []
        sampled: list[bool] = []
        logprobs: list[float] = []
        segments = []
        for chain in self._chains():
            after_prompt = bool(prompt) and chain[0].context[: len(prompt)] == prompt
            start = len(prompt) if after_prompt else 0
            done = start
            for turn in chain:
                given = turn.context[done:]
                ids += given + turn.completion.ids.tolist()
                sampled += [False] * len(given) + [True] * len(turn.completion.ids)
                logprobs += [0.0] * len(given) + turn.completion.logprobs.tolist()
                done = len(turn.ids)
            segments.append(Segment(done - start, after_prompt))

        finish: Finish = "stop"
        messages: list[Message] = []
        if self.turns:
            finish = self.turns[-1].completion.finish
            conversation = self.conversation
            messages = conversation[common_length(self.turns[0].messages, conversation) :]
        if self.cut_off:
            finish = "length"
        return Completion(
            ids=np.array(ids, np.int32),
            sampled=np.array(sampled, np.bool_),
            logprobs=np.array(logprobs, np.float32),
            finish=finish,
            segments=tuple(segments),
            messages=messages,
        )

    def _chains(self) -> list[list[CompletedTurn]]:
        """Group the turns into sequences, in which each turn continues the tokens of the one before."""
        chains: list[list[CompletedTurn]] = []
        for turn in self.turns:
            continued = next((chain for chain in chains if chain[-1] is turn.parent), None)
            if continued is None:
                chains.append([turn])
            else:
                continued.append(turn)
        return chains

    def _check_limits(self, context: list[int]) -> None:
        """Mark the episode as cut off, and raise LimitError, if it has no room for a turn with this context."""
        max_turns = self._chat.max_turns
        max_tokens = self._chat.limit
        if self._turns_begun >= max_turns:
            problem = f"The episode has had its {max_turns} turns (episodes.max_turns)."
        elif len(context) >= max_tokens:
            problem = f"The messages have {len(context)} tokens, and the limit is {max_tokens} (episodes.max_tokens)."
        else:
            return
        self.cut_off = True
        raise LimitError(problem)

    def _prompt_of(self, context: list[int], parent: CompletedTurn | None) -> list[int]:
        """Return the part of a context that the sampler gets as the prompt.

        That is the context of the episode's first turn, or of this sequence's, if this one begins with it.
        """
        first_turns = self.turns[:1]
        if parent:
            first_turns.append(parent.root)
        for turn in first_turns:
            if context[: len(turn.context)] == turn.context:
                return turn.context
        return context

    def _context(
        self, messages: list[Message], tools: list[Schema], text: str
    ) -> tuple[CompletedTurn | None, list[int]]:
        """Return the latest turn that `text` continues, if any, and the tokens of `text`, reusing that turn's."""
        for turn in reversed(self.turns):
            if not text.startswith(turn.context_text):
                continue
            rest = self._after(turn, messages, tools, text)
            if rest is not None:
                return turn, turn.ids + self._chat.renderer.encode(rest)
        return None, self._chat.renderer.encode(text)

    def _after(self, turn: CompletedTurn, messages: list[Message], tools: list[Schema], text: str) -> str | None:
        """Return the text that follows the turn, if `text` holds that turn, at most spelt differently."""
        chat = self._chat
        start = len(turn.context_text)
        index = len(turn.messages)
        if len(messages) <= index or not _same(messages[index], turn.message):
            return None
        sampled = chat.renderer.decode(turn.completion.ids.tolist())
        if text.startswith(sampled, start):
            return text[start + len(sampled) :]

        # A template lays out tool calls and white space in its own way. It must not have dropped any words.
        up_to_turn = chat.render(messages[: index + 1], tools, add_generation_prompt=False)
        eos_start, eos = max(((up_to_turn.rfind(end), end) for end in chat.ends), default=(-1, ""))
        eos_end = eos_start + len(eos)
        words_kept = _without_space(turn.message["content"]) in _without_space(up_to_turn[start:])
        if turn.completion.finish == "stop" or eos_start < start:
            return None
        if not words_kept or not text.startswith(up_to_turn[:eos_end]):
            return None
        if turn.completion.finish == "eos":  # the turn's own tokens end with it
            return text[eos_end:]
        return text[eos_start:]


def _without_space(text: str) -> str:
    return "".join(text.split())


def _same(a: Message, b: Message) -> bool:
    return a["role"] == b["role"] and str(a["content"]).strip() == b["content"].strip() and calls_of(a) == calls_of(b)
