"""The built-in rewards. They run in the user-code pool like any other, since they read model output."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from headway.errors import InputError
from headway.types import Rollout, answer_of, last_reply

_GOLD_COLUMNS = ("answer", "solution")
_THINK_THEN_ANSWER = r"<think>.*?</think>\s*<answer>.*?</answer>"


class Reading(NamedTuple):
    """The other ways to read a completion's last message, beside its text. A built-in gets one for each completion."""

    thought: str
    answer: str
    tagged: str  # see `Rollout.tagged_text`

    @classmethod
    def of(cls, rollout: Rollout) -> Reading:
        message = last_reply(rollout.messages)
        return cls(message.get("reasoning_content", ""), answer_of(message), rollout.tagged_text)


def math(
    completions: list[Any],
    column: str | None = None,
    *,
    answer_only: bool = False,
    readings: Sequence[Reading] = (),
    **columns: Any,
) -> list[float | None]:
    """1 if the completion's final answer equals the row's, as mathematics. None if the row's cannot be read."""
    from math_verify import parse, verify

    def read(answer: str) -> Any:
        """Read text that is nothing but an answer, in LaTeX or not."""
        if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer):
            answer = answer.replace(",", "")
        is_delimited_or_prose = re.search(r"\$|\\boxed|[a-z]{3} ", answer)
        return parse(answer if is_delimited_or_prose else f"${answer}$") or parse(answer)

    def score(text: str, gold: str | None) -> float | None:
        if gold is None:
            return None
        expected = read(gold)
        if not expected:
            return None
        marked = ["".join(match).strip() for match in re.findall(r"<answer>([^<]*)</answer>|####(.*)", text)]
        readings = [read(marked[-1]), parse(marked[-1])] if marked else [parse(text)]
        return float(any(verify(expected, reading) for reading in readings))

    return list(map(score, _texts(completions, readings, answer_only), _golds(column, columns)))


def exact(
    completions: list[Any],
    column: str | None = None,
    *,
    answer_only: bool = False,
    readings: Sequence[Reading] = (),
    **columns: Any,
) -> list[float | None]:
    """1 if the completion is the row's answer, apart from white space at the ends."""
    pairs = zip(_texts(completions, readings, answer_only), _golds(column, columns), strict=True)
    return [None if gold is None else float(text.strip() == gold) for text, gold in pairs]


def format(
    completions: list[Any],
    pattern: str = _THINK_THEN_ANSWER,
    *,
    answer_only: bool = False,
    readings: Sequence[Reading] = (),
) -> list[float]:
    """1 if the whole completion matches the pattern, apart from white space at the ends.

    A pattern that names <think> may also match a thought that the template opened, or that has other markers.
    """

    def matches(text: str) -> bool:
        return re.fullmatch(pattern, text.strip(), re.S) is not None

    matched = [matches(text) for text in _texts(completions, readings, answer_only)]
    if "<think>" in pattern and not answer_only:
        for number, reading in enumerate(readings):
            if reading.tagged and matches(reading.tagged):
                matched[number] = True
    return list(map(float, matched))


def length(completion_ids: list[list[int]], target: int = 0, scale: float = 100) -> list[float]:
    """−1 for each `scale` tokens between the completion's length and the target."""
    return [-abs(len(ids) - target) / scale for ids in completion_ids]


def check(name: str, args: Mapping[str, Any], columns: Collection[str], data: str) -> None:
    """Refuse a built-in that could not work on this data."""
    if name == "math" and importlib.util.find_spec("math_verify") is None:
        raise InputError(
            'The reward "math" needs math-verify. Install it with `pip install "math-verify[antlr4_13_2]"`.'
        )
    wanted = [args["column"]] if "column" in args else ["tests"] if name == "code" else _GOLD_COLUMNS
    if name in ("math", "exact", "code") and not set(wanted) & set(columns):
        raise InputError(
            f'The reward "{name}" needs a column "{wanted[0]}", and {data} has only: {", ".join(columns)}. '
            f'Name the right one, as in {{ use = "{name}", args = {{ column = "..." }} }}.'
        )
    if not isinstance(args.get("answer_only", False), bool):
        raise InputError(f'The answer_only of the reward "{name}" is {args["answer_only"]!r}. Give true or false.')
    if name == "code" and (unknown := set(args) - {"column", "partial"}):
        raise InputError(
            f'The reward "code" takes column and partial, not {min(unknown)}. Its limits are in `sandbox`.'
        )
    if name == "format":
        try:
            re.compile(args.get("pattern", ""))
        except (re.error, TypeError) as error:
            raise InputError(f'The pattern of the reward "format" is not a regular expression: {error}.') from None


def _texts(completions: list[Any], readings: Sequence[Reading], answer_only: bool) -> list[str]:
    if answer_only:
        return [reading.answer for reading in readings]
    return [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]


def _golds(column: str | None, columns: Mapping[str, list[Any]]) -> list[str | None]:
    """Return each row's correct answer. GSM8K gives a worked solution, then `####` and the answer."""
    values = columns[column or next(name for name in _GOLD_COLUMNS if name in columns)]
    return [None if value is None else str(value).rpartition("####")[2].strip() for value in values]
