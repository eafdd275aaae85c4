"""The user-code process: imports the user's functions, calls them, and turns whatever they do into plain data."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import os
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headway.core.errors import InputError, summarize
from headway.core.functions import Function
from headway.core.progress import Pace, phase
from headway.core.sealed import unseal
from headway.rollout.calls import AdvantageCall, Errand, Failure, ForeignSpec, RewardCall, Scores, Setup, Signature
from headway.rollout.dialects import Foreign
from headway.rollout.values import values_of
from headway.runtime import waiting, worker

_LONGEST_EXTRA = 10_000


def main(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # if memory runs out, the kernel should take this process before a learner
        Path("/proc/self/oom_score_adj").write_text("1000")
    worker.serve(connection, Host().answer)


class Host:
    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self._foreign: dict[str, Foreign] = {}
        self._signatures: dict[str, Signature] = {}

    def answer(self, request: Setup | RewardCall | AdvantageCall | Errand) -> object:
        try:
            if isinstance(request, Setup):
                return self._set_up(request)
            with phase(f"running {request.name}"):
                if isinstance(request, Errand):
                    return request.run(self._functions)
                return self._reward(request) if isinstance(request, RewardCall) else self._advantage(request)
        except BaseException as error:  # SystemExit and KeyboardInterrupt are the user's code failing too
            refused = isinstance(error, InputError)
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
                elif isinstance(spec, ForeignSpec):
                    self._foreign[name] = Foreign(spec)
                    fingerprint = f"{spec.dialect} {spec.function.fingerprint(self._foreign[name].function)}"
                    self._signatures[name] = Signature(required=[], accepted=None, fingerprint=fingerprint)
                    continue
                else:
                    from headway.rollout.reward_model import RewardModel

                    function, fingerprint = RewardModel(spec), spec.model.identity
            self._functions[name], self._signatures[name] = function, _signature(name, function, fingerprint)
        return self._signatures

    def _reward(self, call: RewardCall) -> Scores | Failure:
        metrics: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = {}
        columns = {name: [copy.deepcopy(unseal(value)) for value in values] for name, values in call.columns.items()}
        offered: dict[str, Any] = {
            **columns,
            "prompts": [copy.deepcopy(prompt) for prompt in call.prompts],
            "completions": call.completions,
            "completion_ids": [ids.tolist() for ids in call.completion_ids],
            "trainer_state": call.state,
            "log_metric": lambda name, value: metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: extras.update({str(column): [_plain(value) for value in values]}),
            **call.args,
        }
        lengths, accepted = [len(ids) for ids in call.completion_ids], self._signatures[call.name].accepted
        if foreign := self._foreign.get(call.name):
            result = foreign(call, columns, offered["log_metric"])
        else:
            result = self._functions[call.name](
                **{k: v for k, v in offered.items() if accepted is None or k in accepted}
            )
        if isinstance(values := values_of(waiting.settle(result), lengths), Failure):
            return values
        return Scores(values=values, metrics=metrics, extras={k: v for k, v in extras.items() if len(v) == len(values)})

    def _advantage(self, call: AdvantageCall) -> Scores | Failure:
        import numpy as np

        values = values_of(self._functions[call.name](np.array(call.rewards)), [None] * len(call.rewards))
        return values if isinstance(values, Failure) else Scores(values=values)


def _signature(name: str, function: Callable[..., Any], fingerprint: str) -> Signature:
    if inspect.isclass(function) and not name.startswith("environment"):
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


def _plain(value: Any) -> Any:
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text) if len(text) <= _LONGEST_EXTRA else text[:_LONGEST_EXTRA]
