"""How a worker loads a reward function or a reward model."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from headway.config.functions import Function
from headway.errors import InputError
from headway.model_ref import ModelRef
from headway.rewards.calls import STANDARD_ARGUMENTS, THOUGHT_ARGUMENTS
from headway.utils.text import summarize
from headway.workers.calls import LoadedFunction, Signature, Spec
from headway.workers.signatures import signature_of, with_fingerprints


@dataclass(frozen=True, slots=True)
class RewardSpec(Spec):
    """A reward function with TRL's signature, or a factory that makes one from `args`."""

    function: Function
    args: Mapping[str, Any]

    def load(self, name: str) -> LoadedFunction:
        loaded = self.function.load()
        made = _made_by_factory(name, loaded, self.args)
        reward = loaded if made is None else made
        used_args = () if made is None else tuple(self.args)
        supplied = (*STANDARD_ARGUMENTS, *THOUGHT_ARGUMENTS)
        signature = replace(signature_of(reward), supplied=supplied, used_args=used_args)
        return LoadedFunction(reward, with_fingerprints(signature, self.function, loaded))


@dataclass(frozen=True, slots=True, kw_only=True)
class RewardModelSpec(Spec):
    """A sequence classifier, and which of its outputs is the reward."""

    model: ModelRef
    tokenizer: ModelRef
    label: int | str | None
    logit: bool
    device: str
    batch_size: int
    trust_remote_code: bool

    def load(self, name: str) -> LoadedFunction:
        # Imported by name, since it needs torch and the controller imports this module.
        model = importlib.import_module("headway.rewards.reward_model").RewardModel(self)
        identity = self.model.identity
        signature = replace(
            signature_of(model), supplied=STANDARD_ARGUMENTS, fingerprint=identity, format_1_fingerprint=identity
        )
        return LoadedFunction(model, signature)


def _made_by_factory(name: str, function: Callable[..., Any], args: Mapping[str, Any]) -> Callable[..., Any] | None:
    """If this is a class, or a function that takes no completions, return the reward that it makes from `args`."""
    signature = signature_of(function)
    if inspect.isclass(function):
        if not any("__call__" in vars(base) for base in function.__mro__):
            raise InputError(f"{name} is a class whose instances cannot be called. Give a function, or add __call__.")
        if missing := [key for key in signature.required if key not in args]:
            raise InputError(f'The reward {name} is a class that needs "{missing[0]}". Give that in its args.')
    elif not _is_factory(signature, args):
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


def _is_factory(signature: Signature, args: Mapping[str, Any]) -> bool:
    """Return whether a function takes none of a reward's arguments, and can be called with `args` alone."""
    if signature.accepted is None or signature.by_position:
        return False
    accepted = set(signature.accepted)
    if accepted & {*STANDARD_ARGUMENTS, "environments"}:
        return False
    if accepted & (set(THOUGHT_ARGUMENTS) - set(args)):
        return False
    return set(signature.required) <= set(args) <= accepted
