"""Check, before the first step, that a run can supply the arguments that a reward takes."""

from __future__ import annotations

from collections.abc import Collection

from headway.config.tables import Reward
from headway.errors import InputError, did_you_mean
from headway.workers.calls import Signature

_VERL = ("solution_str", "ground_truth", "data_source", "solution_strs", "ground_truths", "data_sources")
# Argument names that show a reward to be written for another library, and what to tell its author.
_DIALECT_HINTS = {
    **dict.fromkeys(
        _VERL, 'verl or TinyZero. Set its dialect to "verl" (it gets the reply) or "tinyzero" (it gets the prompt too)'
    ),
    **dict.fromkeys(("samples", "outputs"), 'trlX. Set its dialect to "trlx", or for a metric_fn to "trlx-metrics"'),
}


def check(reward: Reward, signature: Signature, columns: Collection[str], data: str) -> list[str]:
    """Refuse a reward that cannot be called with these columns, and return warnings."""
    title = reward.title
    is_trl = reward.dialect == "trl"
    if reward.dialect in ("verl", "tinyzero") and "reward_model" not in columns:
        raise InputError(f"The reward {title} reads reward_model.ground_truth, and {data} has no such column.")
    args = [name for name in reward.args if name not in signature.used_args]
    passed_columns = [name for name in columns if name != "prompt"] if signature.gets_columns else []
    offered = [*signature.supplied, *passed_columns, *args]
    called = f"It is called by keyword with: {', '.join(offered)}."
    if signature.by_position:
        raise InputError(f"The reward {title} takes its arguments only by position. {called}")
    for name in signature.required:
        if name in offered:
            continue
        if is_trl and name in _DIALECT_HINTS:
            raise InputError(f"The reward {title} is written for {_DIALECT_HINTS[name]}.")
        why = f"is not a column of {data}" if signature.gets_columns else f"{reward.dialect} does not pass"
        or_rename = ", or rename a column with its columns" if signature.gets_columns else ""
        raise InputError(
            f'The reward {title} needs an argument "{name}", which {why}.{did_you_mean(name, offered)} {called} '
            f"Give a fixed value in its args{or_rename}."
        )
    accepted = signature.accepted
    unused = [
        f'The reward {title} takes no "{name}".{did_you_mean(name, accepted)}'
        for name in args
        if accepted is not None and name not in accepted
    ]
    if unused and is_trl:
        raise InputError(unused[0])
    return [f"{problem} That entry of its args has no effect." for problem in unused]
