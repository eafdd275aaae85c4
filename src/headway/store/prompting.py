"""Work out how a run prompted its model, so that a chat or a model card can do the same without the data."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from headway import content
from headway.config.chat import PROMPTING
from headway.config.config import Config
from headway.config.settings import Settings
from headway.store.folder import RunFolder
from headway.store.journal import DAMAGE, Journal
from headway.store.reopening import MULTI_TURN
from headway.store.settings import may_be_same, storable
from headway.types import Prompt

_SHAPE_THE_PROMPT = ("system_prompt", "chat", "chat_template", "chat_template_args")
_PROMPTS_READ = 16


def of_run(folder: RunFolder) -> Settings:
    """Return the run's PROMPTING settings. `chat` is left out if it depends on whether there is a chat template.

    The journal shows what the settings do not: whether the rows were messages, and any system message of their own.
    """
    stored = folder.settings()
    settings = {name: stored[name] for name in PROMPTING if name in stored}
    prompts = _some_prompts(Journal(folder.path))
    if has_tools(stored) or any(isinstance(prompt, list) for prompt in prompts):
        settings["chat"] = True
    elif prompts and not stored.get("system_prompt"):
        settings.setdefault("chat", False)
    system_messages = {_system_message(prompt) for prompt in prompts}
    if len(system_messages) == 1 and (shared := system_messages.pop()):
        settings["system_prompt"] = shared
    return settings


def has_tools(stored: Mapping[str, Any]) -> bool:
    """Return whether a run with these settings trained on episodes with tools, an environment or an agent."""
    return any(stored.get(name) for name in MULTI_TURN)


def _some_prompts(journal: Journal) -> list[Prompt]:
    """Return a few prompts of the newest steps that can be read."""
    prompts: list[Prompt] = []
    for step in reversed(journal.steps()):
        with contextlib.suppress(*DAMAGE):
            groups = itertools.islice(journal.excerpt(step).groups, _PROMPTS_READ)
            prompts += [group.task.prompt for _, group in groups]
        if len(prompts) >= _PROMPTS_READ:
            break
    return prompts


def _system_message(prompt: Prompt) -> str | None:
    if isinstance(prompt, list) and prompt[0]["role"] == "system":
        return content.text_of(prompt[0]["content"])
    return None


def differences(folder: RunFolder, config: Config) -> list[str]:
    """Return the settings that shape a prompt, and that the run had otherwise."""
    trained_with = folder.settings()
    in_use = storable(config.model_dump(include=set(_SHAPE_THE_PROMPT)))
    return [name for name in _SHAPE_THE_PROMPT if not may_be_same(trained_with.get(name), in_use.get(name))]
