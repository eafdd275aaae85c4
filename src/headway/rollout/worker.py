"""The user-code process: imports the user's functions, calls them, and turns whatever they do into plain data."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import os
import reprlib
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headway.core.errors import InputError, summarize
from headway.core.functions import Function
from headway.core.progress import Pace, phase
from headway.core.sealed import unseal
from headway.rollout.calls import LARGEST_REWARD, AdvantageCall, Failure, RewardCall, Scores, Setup, Signature, Value
from headway.runtime import waiting, worker

_LONGEST_EXTRA = 10_000


def main(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # if memory runs out, the kernel should take this process before a learner
        Path("/proc/self/oom_score_adj").write_text("1000")
    worker.serve(connection, Host().answer)


class Host:
    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self._signatures: dict[str, Signature] = {}

    def answer(self, request: Setup | RewardCall | AdvantageCall) -> object:
        try:
            if isinstance(request, Setup):
                return self._set_up(request)
            with phase(f"running {request.name}"):
                return self._reward(request) if isinstance(request, RewardCall) else self._advantage(request)
        except BaseException as error:  # SystemExit and KeyboardInterrupt are the user's code failing too
            refused = isinstance(error, InputError) and isinstance(request, Setup)
            frames = traceback.TracebackException.from_exception(error)
            frames.stack[:] = [frame for frame in frames.stack if frame.filename != __file__]
            what = str(error) if refused else f"raised {summarize(error)}"
            return Failure(kind="raised", what=what, evidence={"Stack": "".join(frames.format())}, pid=os.getpid())

    def _set_up(self, setup: Setup) -> dict[str, Signature]:
        sys.path[:0] = setup.search_path
        for name, spec in setup.functions.items():
            with phase(f"importing {name}", Pace.PATIENT):
                if isinstance(spec, Function):
                    function = spec.load()
                    fingerprint = spec.fingerprint(function)
                else:
                    from headway.rollout.reward_model import RewardModel

                    function, fingerprint = RewardModel(spec), spec.model.identity
            self._functions[name], self._signatures[name] = function, _signature(name, function, fingerprint)
        return self._signatures

    def _reward(self, call: RewardCall) -> Scores | Failure:
        metrics: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = {}
        offered = {
            **{name: [copy.deepcopy(unseal(value)) for value in values] for name, values in call.columns.items()},
            "prompts": [copy.deepcopy(prompt) for prompt in call.prompts],
            "completions": call.completions,
            "completion_ids": call.completion_ids,
            "trainer_state": call.state,
            "log_metric": lambda name, value: metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: extras.update({str(column): [_plain(value) for value in values]}),
            **call.args,
        }
        lengths, accepted = [len(ids) for ids in call.completion_ids], self._signatures[call.name].accepted
        result = self._functions[call.name](**{k: v for k, v in offered.items() if accepted is None or k in accepted})
        if isinstance(values := _values(waiting.settle(result), lengths), Failure):
            return values
        return Scores(values=values, metrics=metrics, extras={k: v for k, v in extras.items() if len(v) == len(values)})

    def _advantage(self, call: AdvantageCall) -> Scores | Failure:
        import numpy as np

        values = _values(self._functions[call.name](np.array(call.rewards)), [-1] * len(call.rewards))
        return values if isinstance(values, Failure) else Scores(values=values)


def _signature(name: str, function: Callable[..., Any], fingerprint: str) -> Signature:
    if inspect.isclass(function):
        raise InputError(f"{name} is a class. Give a function, or an instance that can be called.")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return Signature(required=[], accepted=None, fingerprint=fingerprint)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Signature(
        required=[p.name for p in named if p.default is p.empty],
        accepted=None if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in named],
        fingerprint=fingerprint,
    )


def _values(result: Any, lengths: list[int]) -> list[Value] | Failure:
    items = _listed(result)
    if not isinstance(items, list) or len(items) != len(lengths):
        got = f"{len(items)} values" if isinstance(items, list) else reprlib.repr(result)
        return Failure(kind="malformed", what=f"returned {got} for {len(lengths)} completions", pid=os.getpid())
    return [_value(_listed(item), length) for item, length in zip(items, lengths, strict=True)]


def _value(item: Any, length: int) -> Value:
    if item is None:
        return None
    per_token = isinstance(item, list) and len(item) == length
    try:
        numbers = [_number(number) for number in (item if per_token else [item])]
    except (TypeError, ValueError, OverflowError):
        return Failure(kind="malformed", what=f"returned {reprlib.repr(item)} for a completion of {length} tokens")
    if not sum(map(abs, numbers)) < LARGEST_REWARD:
        return Failure(kind="not-finite", what=f"returned {reprlib.repr(item)}")
    return numbers if per_token else numbers[0]


def _number(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError
    return float(value)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    is_sequence = hasattr(value, "__iter__") and not isinstance(value, str | bytes | Mapping | set)
    return list(value) if is_sequence else value


def _plain(value: Any) -> Any:
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text) if len(text) <= _LONGEST_EXTRA else text[:_LONGEST_EXTRA]
