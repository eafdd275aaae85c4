"""A completion while it is being generated."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from headway.models.tokens import Context
from headway.picture import Pictures, shifted
from headway.protocol import GenerationRequest
from headway.types import Completion, Finish, Ids, content_key


@dataclass(slots=True, eq=False)
class Sequence:
    """The host's record of a completion. All that the device holds of it can be rebuilt from this."""

    prompt_ids: Ids
    seed: int
    max_new_tokens: int
    stop: list[str] = field(default_factory=list)
    episode: int | None = None  # if another turn may follow this one
    earlier: list[int] = field(default_factory=list)  # the tokens between the prompt and this turn
    prompt_pictures: Pictures = ()
    earlier_pictures: Pictures = ()  # counted from the start of `earlier`
    ids: list[int] = field(default_factory=list)  # the tokens drawn in this turn
    logprobs: list[float] = field(default_factory=list)  # one for each of `ids`
    finish: Finish | None = None  # why it ended; None while it runs

    @classmethod
    def start(cls, request: GenerationRequest) -> Sequence:
        begun = request.begun
        return cls(
            request.prompt_ids,
            request.seed,
            request.max_new_tokens,
            request.stop,
            request.episode,
            list(request.earlier),
            request.prompt_pictures,
            request.earlier_pictures,
            ids=begun.ids.tolist() if begun else [],
            logprobs=begun.logprobs.tolist() if begun else [],
        )

    @property
    def prompt_key(self) -> bytes:
        """A hash of the prompt. Sequences with the same key share their prompt's pages."""
        return content_key(self.prompt_ids, self.prompt_pictures)

    @property
    def after_prompt(self) -> list[int]:
        return self.earlier + self.ids

    @property
    def context(self) -> list[int]:
        """All its tokens so far: the prompt, earlier turns and this one."""
        return self.prompt_ids.tolist() + self.after_prompt  # type: ignore[no-any-return]

    @property
    def pictures(self) -> Pictures:
        """All those in its context."""
        return self.prompt_pictures + shifted(self.earlier_pictures, len(self.prompt_ids))

    @property
    def with_pictures(self) -> Context:
        return Context(np.array(self.context, np.int32), self.pictures)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.earlier) + len(self.ids)

    @property
    def remaining(self) -> int:
        """How many more tokens it may get."""
        return self.max_new_tokens - len(self.ids)

    @property
    def max_length(self) -> int:
        return self.length + self.remaining

    def completion(self) -> Completion:
        """Return its tokens. One that is still running counts as cut off."""
        ids = np.array(self.ids, np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        return Completion(
            ids=ids, sampled=np.ones(len(ids), np.bool_), logprobs=logprobs, finish=self.finish or "length"
        )
