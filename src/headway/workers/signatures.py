"""What a user's function takes, and whether a run can supply that."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from headway.config.tables import Reward
from headway.errors import InputError, did_you_mean, summarize
from headway.workers.calls import STANDARD_ARGUMENTS, Signature

_VERL = ("solution_str", "ground_truth", "data_source", "solution_strs", "ground_truths", "data_sources")
_TELLTALES = {
    **dict.fromkeys(
        _VERL, 'verl or TinyZero. Set its dialect to "verl" (it gets the reply) or "tinyzero" (it gets the prompt too)'
    ),
    **dict.fromkeys(("samples", "outputs"), 'trlX. Set its dialect to "trlx", or for a metric_fn to "trlx-metrics"'),
}


def signature_of(function: Callable[..., Any], positional: int = 0) -> Signature:
    """Describe the keywords that a function takes, after this many arguments that are given by position."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return Signature(required=[], accepted=None)
    rest = [p for p in parameters[positional:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    keywords = [p.name for p in rest if p.kind is not p.POSITIONAL_ONLY]
    only_star = not (positional or takes_any or keywords) and any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return Signature(
        required=[p.name for p in rest if p.default is p.empty],
        accepted=None if takes_any else keywords,
        by_position=only_star or any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in rest),
    )


def accepted_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    accepted = signature_of(function).accepted
    return {name: value for name, value in offered.items() if accepted is None or name in accepted}


def made_by_factory(name: str, function: Callable[..., Any], args: Mapping[str, Any]) -> Callable[..., Any] | None:
    """If this is a class, or a function that could not see a reply, return the reward that it makes from `args`."""
    signature = signature_of(function)
    if inspect.isclass(function):
        if not any("__call__" in vars(base) for base in function.__mro__):
            raise InputError(f"{name} is a class whose instances cannot be called. Give a function, or add __call__.")
        if missing := [key for key in signature.required if key not in args]:
            raise InputError(f'The reward {name} is a class that needs "{missing[0]}". Give that in its args.')
    elif (
        signature.accepted is None
        or signature.by_position
        or {*STANDARD_ARGUMENTS, "environments"} & set(signature.accepted)
        or not set(signature.required) <= set(args) <= set(signature.accepted)
    ):
        return None
    try:
        made = function(**args)
    except Exception as error:
        raise InputError(
            f"The reward {name} takes no completions, so it was called with its args, as a factory. "
            f"It raised {summarize(error)}."
        ) from None
    if not callable(made):
        raise InputError(
            f"The reward {name} takes no completions, and does not return a function either. "
            "Write it as `def reward(completions, **kwargs)`."
        )
    return made  # type: ignore[no-any-return]


def check(reward: Reward, signature: Signature, columns: Collection[str], data: str) -> list[str]:
    """Refuse a reward that cannot be called with these columns, and return warnings."""
    title, trl = reward.title, reward.dialect == "trl"
    if reward.dialect in ("verl", "tinyzero") and "reward_model" not in columns:
        raise InputError(f"The reward {title} reads reward_model.ground_truth, and {data} has no such column.")
    args = [name for name in reward.args if name not in signature.used_args]
    offered = [*signature.supplied, *(name for name in columns if name != "prompt" and signature.gets_columns), *args]
    called = f"It is called by keyword with: {', '.join(offered)}."
    if signature.by_position:
        raise InputError(f"The reward {title} takes its arguments only by position. {called}")
    for name in signature.required:
        if name in offered:
            continue
        if trl and name in _TELLTALES:
            raise InputError(f"The reward {title} is written for {_TELLTALES[name]}.")
        source = f"is not a column of {data}" if signature.gets_columns else f"{reward.dialect} does not pass"
        raise InputError(
            f'The reward {title} needs an argument "{name}", which {source}.{did_you_mean(name, offered)} {called} '
            f"Give a fixed value in its args{', or rename a column with its columns' * signature.gets_columns}."
        )
    accepted = signature.accepted
    unused = [
        f'The reward {title} takes no "{name}".{did_you_mean(name, accepted)}'
        for name in args
        if accepted is not None and name not in accepted
    ]
    if unused and trl:
        raise InputError(unused[0])
    return [f"{problem} That entry of its args has no effect." for problem in unused]
