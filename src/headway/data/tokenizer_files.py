"""Load a model's tokenizer and config, and read from them what the renderer needs to know."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from headway.config.config import Config
from headway.errors import InputError, did_you_mean
from headway.model_ref import ModelRef
from headway.utils.text import summarize


def load(kind: str, model: ModelRef, config: Config) -> Any:
    """Load with transformers' "AutoTokenizer" or "AutoConfig". Raises InputError."""
    import transformers

    try:
        return model.load(getattr(transformers, kind), trust_remote_code=config.trust_remote_code)
    except Exception as error:
        what = "tokenizer" if kind == "AutoTokenizer" else "config"
        raise InputError(f"The {what} of {model.name} cannot be loaded. {summarize(error)}") from None


def has_vocabulary(tokenizer: Any) -> bool:
    """Return whether a tokenizer has more than special tokens, which are all it has if its files are missing."""
    return len(tokenizer) > len(tokenizer.all_special_ids)


def check_critic_vocabulary(policy_tokenizer: Any, critic: ModelRef, config: Config) -> None:
    """Raise InputError if the critic has a tokenizer that gives any of the policy's tokens another id."""
    tokenizer = load("AutoTokenizer", critic, config)
    if not tokenizer:
        return
    policy_ids = policy_tokenizer.get_vocab()
    critic_ids = tokenizer.get_vocab()
    differs = any(critic_ids.get(token, token_id) != token_id for token, token_id in policy_ids.items())
    if has_vocabulary(tokenizer) and differs:
        raise InputError("critic.model has another vocabulary than the policy, whose tokens it must read.")


def eos_ids(tokenizer: Any, policy: ModelRef, model_config: Any, config: Config) -> frozenset[int]:
    """Return every end token that the tokenizer, the model's configs or the settings name."""
    from transformers import GenerationConfig

    named = [tokenizer.eos_token_id, getattr(model_config, "eos_token_id", None), config.sampling.eos_token_ids]
    with contextlib.suppress(OSError, ValueError):
        named.append(policy.load(GenerationConfig).eos_token_id)
    ids: list[int] = []
    for entry in named:
        if isinstance(entry, list):
            ids += entry
        elif entry is not None:
            ids.append(entry)
    return frozenset(ids)


def unread_template_arguments(tokenizer: Any, given: Mapping[str, Any]) -> list[str]:
    """Return a warning for each of `chat_template_args` that the tokenizer's chat template never reads."""
    import jinja2

    templates = tokenizer.chat_template
    source = "".join(templates.values()) if isinstance(templates, dict) else templates
    source = given.get("chat_template") or source
    try:
        read = {word for _, kind, word in jinja2.Environment().lex(source) if kind == "name"}
    except jinja2.TemplateSyntaxError:  # using the template will name what is wrong
        return []
    options = inspect.signature(tokenizer.apply_chat_template).parameters
    return [
        f"chat_template_args.{name} has no effect: the chat template never reads it.{did_you_mean(name, read)}"
        for name in given
        if name not in read and name not in options
    ]
