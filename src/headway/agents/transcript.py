"""Record one episode's turns as tokens.

In later turns the model reads an earlier turn as the very tokens that it sampled, as long as those still match the
messages. Where a history forks or is rewritten, a new sequence begins.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headway import content
from headway.agents.chat import Chat
from headway.agents.messages import assistant, calls_of
from headway.agents.parsing import END_OF_CALL, Parsed, Schema
from headway.config.tables import Sampling
from headway.data.loader import seed_of
from headway.data.pictures import Urls
from headway.data.renderer import Decoded, PictureRefusedError, cut_at_stop
from headway.picture import Picture, Pictures, between, shifted
from headway.protocol import GenerationRequest
from headway.runtime.waiting import offload
from headway.types import Completion, Finish, Message, Segment, VersionSpan, answer_of, common_length, with_version
from headway.utils.progress import tick

TurnSampler = Callable[[GenerationRequest], Awaitable[Completion]]
Parser = Callable[[str, list[Schema], int], Awaitable[Parsed]]  # as parsing.parse


class LimitError(Exception):
    """The episode has no room for another turn."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CompletedTurn:
    """One turn of the model: the context that it read, the tokens that it sampled, and the message that they make."""

    messages: list[Message]  # those before it
    tools: list[Schema]
    context_text: str
    context: list[int]
    pictures: Pictures  # among `context`
    parent: CompletedTurn | None  # the turn whose tokens the context begins with
    completion: Completion
    message: Message
    tagged_text: str  # see `Rollout`
    error: str | None  # if it made a call that could not be read
    stop_string: str | None = None  # the one that ended it

    @property
    def ids(self) -> list[int]:
        return [*self.context, *self.completion.ids.tolist()]

    def begins_with(self, ids: list[int], pictures: Pictures) -> bool:
        return _begins_with(self.context, self.pictures, ids, pictures)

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
        self.escaped = chat.escaped
        self._sampling = sampling
        self._sample = sample
        self._parse = parse
        self.turns: list[CompletedTurn] = []
        self.cut_off = False  # by a bound on the episode
        self.alone = False  # whether the episode must not share its process
        self._turns_begun = 0

    @property
    def pictures(self) -> Urls | None:
        """Where the pictures of this episode may come from, or None if the model can see none."""
        renderer = self._chat.renderer
        return renderer.urls if renderer.processor else None

    async def speak(
        self, messages: list[Message], tools: list[Schema], *, most: int | None = None, stop: Sequence[str] = ()
    ) -> CompletedTurn:
        """Sample the next message, of at most `most` tokens. Raises LimitError or TemplateError."""
        chat = self._chat
        sampling = self._sampling
        messages = self._with_thoughts(messages)
        text = chat.render(messages, tools)
        try:
            await self._measure(content.pictures_in(messages))
            parent, context, pictures = self._context(messages, tools, text)
        except ValueError as error:
            raise PictureRefusedError(f"The messages cannot be used: {error}.") from None
        self._check_limits(context)
        self._turns_begun += 1
        number = self._turns_begun  # other turns may begin while this one is sampled

        prompt = self._prompt_of(context, pictures, parent)
        request = GenerationRequest(
            episode=self.number,
            prompt_ids=np.array(prompt, np.int32),
            prompt_pictures=between(pictures, 0, len(prompt)),
            earlier=context[len(prompt) :],
            earlier_pictures=between(pictures, len(prompt), len(context)),
            seed=seed_of(self._seed, number),
            max_new_tokens=min(sampling.max_new_tokens, most or sampling.max_new_tokens, chat.limit - len(context)),
            stop=[*sampling.stop, *stop],
        )
        completion = await self._sample(request)

        parsed, decoded = await self._read(completion, text, tools, request.stop)
        message = assistant(decoded.text, parsed.calls, number)
        if decoded.parts:
            message |= decoded.parts.fields
        turn = CompletedTurn(
            messages=messages,
            tools=tools,
            context_text=text,
            context=context,
            pictures=pictures,
            parent=parent,
            completion=completion,
            message=message,
            tagged_text=decoded.tagged_text,
            error=parsed.error,
            stop_string=self._stop_string(completion, request.stop),
        )
        self.turns.append(turn)
        return turn

    @property
    def conversation(self) -> list[Message]:
        """The history as the last turn left it."""
        return [*self.turns[-1].messages, self.turns[-1].message] if self.turns else []

    def completion(self, prompt: list[int], prompt_pictures: Pictures = ()) -> Completion:
        """Return all the sequences, without `prompt` where they begin with it. Each turn is trained exactly once."""
        ids: list[int] = []
        sampled: list[bool] = []
        logprobs: list[float] = []
        pictures: Pictures = ()
        versions: tuple[VersionSpan, ...] = ()
        segments = []
        for chain in self._chains():
            after_prompt = bool(prompt) and chain[0].begins_with(prompt, prompt_pictures)
            start = len(prompt) if after_prompt else 0
            done = start
            for turn in chain:
                given = turn.context[done:]
                pictures += shifted(between(turn.pictures, done, len(turn.context)), len(ids))
                for offset, version in turn.completion.versions:
                    versions = with_version(versions, len(ids) + len(given) + offset, version)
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
            pictures=pictures,
            versions=versions,
        )

    async def _measure(self, pictures: list[Picture]) -> None:
        """Have the processor count the tokens of new pictures in a thread, so that other episodes go on meanwhile."""
        renderer = self._chat.renderer
        seen = {placed.picture for turn in self.turns for placed in turn.pictures}
        new = [picture for picture in pictures if picture not in seen]

        def measure() -> None:
            assert renderer.processor
            for picture in new:
                renderer.processor.expansion(picture)
                tick()

        if new:
            await offload(measure, what="a picture's tokens", whom="the processor", seconds=renderer.patience)

    async def _read(
        self, completion: Completion, context_text: str, tools: list[Schema], stops: Sequence[str]
    ) -> tuple[Parsed, Decoded]:
        """Return a turn's tool calls, and the text that is left without them."""
        renderer = self._chat.renderer
        whole = renderer.decode(completion.ids_without_eos.tolist())
        written = cut_at_stop(whole, stops)
        parsed = Parsed(written)
        if tools:
            split = renderer.thought_format.split(written, context_text)
            # A stop string that ends a call leaves it whole, and the parser must be able to tell.
            ending = END_OF_CALL if whole.startswith(END_OF_CALL, len(written)) else ""
            parsed = await self._parse(written + ending, tools, split.thought_end if split else 0)
        content = parsed.content if parsed.calls else written
        split = renderer.thought_format.split(content, context_text)
        return parsed, renderer.with_parts(renderer.plain(content), split)

    def _stop_string(self, completion: Completion, stops: Sequence[str]) -> str | None:
        if completion.finish != "stop":
            return None
        text = self._chat.renderer.decode(completion.ids.tolist())
        return min((stop for stop in stops if stop in text), key=text.find, default=None)

    def _with_thoughts(self, messages: list[Message]) -> list[Message]:
        """Return the messages, with its thought put back into each that repeats a turn of this episode.

        Most agents send back only `content` and `tool_calls`. The model is still to read the tokens that it sampled.
        """
        restored: list[Message] = []
        for message in messages:
            repeated = [
                turn for turn in self.turns if len(turn.messages) == len(restored) and _same(message, turn.message)
            ]
            same_history = [turn for turn in repeated if turn.messages == restored]
            own = (same_history or repeated)[-1].message if repeated else {}
            if "answer_content" in own:
                restored.append(message | {key: own[key] for key in ("content", "reasoning_content", "answer_content")})
            else:
                restored.append(message)
        return restored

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

    def _prompt_of(self, context: list[int], pictures: Pictures, parent: CompletedTurn | None) -> list[int]:
        """Return the part of a context that the sampler gets as the prompt.

        That is the context of the episode's first turn, or of this sequence's, if this one begins with it.
        """
        first_turns = self.turns[:1]
        if parent:
            first_turns.append(parent.root)
        for turn in first_turns:
            if _begins_with(context, pictures, turn.context, turn.pictures):
                return turn.context
        return context

    def _context(
        self, messages: list[Message], tools: list[Schema], text: str
    ) -> tuple[CompletedTurn | None, list[int], Pictures]:
        """Return the latest turn that `text` continues, if any, and the tokens and pictures of `text`.

        That turn's tokens are reused. Raises ValueError.
        """
        renderer = self._chat.renderer
        pictures = content.pictures_in(messages)
        for turn in reversed(self.turns):
            earlier = [placed.picture for placed in turn.pictures]
            if not text.startswith(turn.context_text) or pictures[: len(earlier)] != earlier:
                continue
            new = pictures[len(earlier) :]
            if new and self._sampled_a_placeholder(turn):  # vLLM would put the new picture there
                continue
            rest = self._after(turn, messages, tools, text)
            if rest is not None:
                ids, placed = renderer.encode_with(rest, new)
                return turn, turn.ids + ids, turn.pictures + shifted(placed, len(turn.ids))
        return None, *renderer.encode_with(text, pictures)

    def _sampled_a_placeholder(self, turn: CompletedTurn) -> bool:
        """Return whether the model wrote a picture's placeholder itself, in this turn or in one that it continues."""
        renderer = self._chat.renderer
        assert renderer.processor
        if renderer.processor.placeholder in renderer.decode(turn.completion.ids.tolist()):
            return True
        return turn.parent is not None and self._sampled_a_placeholder(turn.parent)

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
        rendered = _without_space(up_to_turn[start:])
        said = (turn.message.get("reasoning_content", ""), answer_of(turn.message))
        words_kept = all(_without_space(part) in rendered for part in said)
        if turn.completion.finish == "stop" or eos_start < start:
            return None
        if not words_kept or not text.startswith(up_to_turn[:eos_end]):
            return None
        if turn.completion.finish == "eos":  # the turn's own tokens end with it
            return text[eos_end:]
        return text[eos_start:]


def _begins_with(ids: list[int], pictures: Pictures, first_ids: list[int], first_pictures: Pictures) -> bool:
    """Return whether a sequence begins with these tokens, and has these pictures among them and no part of another."""
    length = len(first_ids)
    return ids[:length] == first_ids and tuple(placed for placed in pictures if placed.start < length) == first_pictures


def _without_space(text: str) -> str:
    return "".join(text.split())


def _same(given: Message, own: Message) -> bool:
    """Return whether a message repeats one of the model's own, with its thought or without any."""
    if given["role"] != own["role"] or calls_of(given) != calls_of(own):
        return False
    thought = str(given.get("reasoning_content") or "").strip()
    if thought and thought != own.get("reasoning_content"):
        return False
    return str(given.get("content") or "").strip() in (own["content"].strip(), answer_of(own).strip())
