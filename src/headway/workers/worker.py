"""The user-code process: imports the user's functions, calls them, and turns whatever they do into plain data."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import socket
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.compat.reward_dialects import DialectReward
from headway.config.functions import Function
from headway.errors import InputError
from headway.runtime import waiting
from headway.runtime.process import worker
from headway.utils import user_files
from headway.utils.pickled_value import unwrap
from headway.utils.progress import Pace, phase
from headway.workers.calls import (
    STANDARD_ARGUMENTS,
    AdvantageCall,
    DialectSpec,
    Failure,
    RewardCall,
    RewardSpec,
    Scores,
    Setup,
    Signature,
    Spec,
    WithFiles,
    WorkerCall,
)
from headway.workers.connections import contacts
from headway.workers.failures import failure_of
from headway.workers.signatures import made_by_factory, signature_of
from headway.workers.values import values_of

_LONGEST_EXTRA = 10_000


def main(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # if memory runs out, the kernel should take this process before a learner
        Path("/proc/self/oom_score_adj").write_text("1000")
    contacts.listen()
    worker.serve(connection, UserCodeWorker().answer)


class UserCodeWorker:
    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self._signatures: dict[str, Signature] = {}

    def answer(self, request: WithFiles) -> WithFiles:
        user_files.pin(request.files)
        return WithFiles(self._answer(request.message), user_files.newly_pinned())

    def _answer(self, request: Setup | RewardCall | AdvantageCall | WorkerCall) -> object:
        try:
            if isinstance(request, Setup):
                return self._set_up(request)
            with phase(f"running {request.name}"), contacts.calling(request.name):
                if isinstance(request, WorkerCall):
                    return request.run(self._functions)
                return self._reward(request) if isinstance(request, RewardCall) else self._advantage(request)
        except BaseException as error:  # SystemExit and KeyboardInterrupt are the user's code failing too
            if isinstance(request, RewardCall):
                signature = self._signatures[request.name]
                keywords = [*signature.supplied, *(request.columns if signature.gets_columns else ())]
                return failure_of(error, [request.completions, request.columns], keywords)
            return failure_of(error, request.given if isinstance(request, WorkerCall) else None)

    def _set_up(self, setup: Setup) -> dict[str, Signature]:
        sys.path[:0] = setup.search_path
        self._load_all(setup.functions.items())
        if any(signature.takes("environments") for signature in self._signatures.values()):
            self._load_all(setup.environments.items())
        user_files.ignore_files_after(setup.began)
        return self._signatures

    def _load_all(self, specs: Iterable[tuple[str, Spec]]) -> None:
        for name, spec in specs:
            with phase(f"importing {name}", Pace.PATIENT):
                self._functions[name], self._signatures[name] = _load(name, spec)

    def _reward(self, call: RewardCall) -> Scores | Failure:
        function, signature, log = self._functions[call.name], self._signatures[call.name], _Log(len(call.prompts))
        columns = {name: [copy.deepcopy(unwrap(value)) for value in values] for name, values in call.columns.items()}
        call = replace(call, args={name: value for name, value in call.args.items() if name not in signature.used_args})
        if isinstance(function, DialectReward):
            result = function(call, columns, log)
        else:
            offered: dict[str, Any] = {
                **columns,
                "prompts": [copy.deepcopy(prompt) for prompt in call.prompts],
                "completions": call.completions,
                "completion_ids": [ids.tolist() for ids in call.completion_ids],
                "trainer_state": call.state,
                "log_metric": log.metric,
                "log_extra": log.extra,
                **call.args,
            }
            result = function(**{name: value for name, value in offered.items() if signature.takes(name)})
        if isinstance(values := values_of(waiting.settle(result), [len(ids) for ids in call.completion_ids]), Failure):
            return values
        connected = bool(contacts.in_this_call)
        return Scores(values=values, metrics=log.metrics, extras=log.extras, warnings=log.warnings, connected=connected)

    def _advantage(self, call: AdvantageCall) -> Scores | Failure:
        import numpy as np

        values = values_of(self._functions[call.name](np.array(call.rewards)), [None] * len(call.rewards))
        return values if isinstance(values, Failure) else Scores(values=values)


class _Log:
    """Collects what one call of a reward logs."""

    def __init__(self, completions: int) -> None:
        self._completions = completions
        self.metrics: list[tuple[str, float]] = []
        self.extras: dict[str, list[Any]] = {}
        self.warnings: dict[str, str] = {}

    def metric(self, name: object, value: Any) -> None:
        self.metrics.append((str(name), float(value)))

    def extra(self, column: object, values: Iterable[Any]) -> None:
        if len(plain := [_plain(value) for value in values]) == self._completions:
            self.extras[str(column)] = plain
        else:
            self.warnings[str(column)] = (
                f'gave log_extra {len(plain)} values of "{column}" for {self._completions} completions, '
                "so they were not kept. Give one for each."
            )


def _load(name: str, spec: Spec) -> tuple[Callable[..., Any], Signature]:
    function: Callable[..., Any]
    if isinstance(spec, DialectSpec):
        function = foreign = DialectReward(spec)
        return function, _identified(foreign.signature, spec.function, foreign.function, f"{spec.dialect} ")
    if isinstance(spec, RewardSpec):
        made = made_by_factory(name, function := spec.function.load(), spec.args)
        function_or_made, used = (function, ()) if made is None else (made, tuple(spec.args))
        signature = replace(signature_of(function_or_made), supplied=STANDARD_ARGUMENTS, used_args=used)
        return function_or_made, _identified(signature, spec.function, function)
    if isinstance(spec, Function):
        if inspect.isclass(function := spec.load()) and not name.startswith("environment"):
            raise InputError(f"{name} is a class. Give a function, or an instance that can be called.")
        return function, _identified(signature_of(function), spec, function)
    from headway.rewards.reward_model import RewardModel

    function, identity = RewardModel(spec), spec.model.identity
    return function, replace(
        signature_of(function), supplied=STANDARD_ARGUMENTS, fingerprint=identity, format_1_fingerprint=identity
    )


def _identified(signature: Signature, source: Function, loaded: Callable[..., Any], prefix: str = "") -> Signature:
    """Add a function's fingerprints to its signature, and pin the files that it has yet to import."""
    own, old = source.fingerprint(loaded), source.format_1_fingerprint(loaded)
    user_files.pin_imports(source.imports)
    return replace(signature, fingerprint=prefix + own, format_1_fingerprint=prefix + old)


def _plain(value: Any) -> Any:
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text) if len(text) <= _LONGEST_EXTRA else text[:_LONGEST_EXTRA]
