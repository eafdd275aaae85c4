"""Check, before the first step, that a run can supply the arguments that a reward takes."""

from __future__ import annotations

from collections.abc import Collection

from headway.config.tables import Reward
from headway.errors import InputError, did_you_mean
from headway.workers.calls import Signature

_VERL = ("solution_str", "ground_truth", "data_source", "solution_strs", "ground_truths", "data_sources")
_TELLTALES = {
    **dict.fromkeys(
        _VERL, 'verl or TinyZero. Set its dialect to "verl" (it gets the reply) or "tinyzero" (it gets the prompt too)'
    ),
    **dict.fromkeys(("samples", "outputs"), 'trlX. Set its dialect to "trlx", or for a metric_fn to "trlx-metrics"'),
}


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
