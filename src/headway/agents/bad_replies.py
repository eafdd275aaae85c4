"""Tell an agent that failed on what the model wrote from one that failed by itself.

Leaving such an episode out would let the model off: only its well-formed replies would ever be scored.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headway.types import Failure
from headway.workers import connections

# By name, since the user may have any of these frameworks, or none.
_OF_THE_MODEL = {
    *("ModelBehaviorError", "ModelRefusalError", "MaxTurnsExceeded"),  # the OpenAI Agents SDK
    *("UnexpectedModelBehavior", "UsageLimitExceeded"),  # PydanticAI
    *("OutputParserException", "StructuredOutputError", "GraphRecursionError"),  # LangChain
    *("AgentParsingError", "LengthFinishReasonError"),  # smolagents; openai
}


@dataclass(frozen=True, slots=True)
class Raised:
    """An agent's exception, with what it says of whose fault it is."""

    failure: Failure
    blames_the_model: bool
    unparsed: list[object]  # what a JSON or pydantic parser failed on

    @classmethod
    def of(cls, error: BaseException, failure: Failure) -> Raised:
        """Read an exception, in the worker."""
        causes = list(connections.causes(error))
        named = any(kind.__name__ in _OF_THE_MODEL for cause in causes for kind in type(cause).__mro__)
        return cls(failure, named, [given for cause in causes for given in _unparsed(cause)])

    def is_from(self, replies: Sequence[str]) -> bool:
        """Return whether the model, which wrote these replies, is to blame."""
        if self.failure.remote or not replies:
            return False
        return self.blames_the_model or any(_is_in(given, reply) for given in self.unparsed for reply in replies)


def _unparsed(error: BaseException) -> Iterator[object]:
    kind = type(error)
    if kind.__name__ == "JSONDecodeError":
        yield str(getattr(error, "doc", None))
    elif kind.__name__ == "ValidationError" and kind.__module__.startswith("pydantic_core"):
        for problem in error.errors():  # type: ignore[attr-defined]
            given = problem["input"]
            if isinstance(given, str):
                yield given
            elif isinstance(given, dict):
                yield [str(key) for key in given] or "{}"
            else:  # a number or a list may be spelt in many ways, but its key in only one
                yield [key for key in problem["loc"] if isinstance(key, str)][:1] or str(given)


def _is_in(given: object, reply: str) -> bool:
    """A list stands for an object with those keys."""
    if isinstance(given, list):
        return all(f'"{key}"' in reply for key in given)
    text = str(given).strip()
    return text in reply if text else not reply.strip()
