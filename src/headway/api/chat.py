"""What `headway chat` does in the user's own process."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO, cast

from headway.api.running import carry_out
from headway.api.saved_steps import at_step
from headway.config import chat as chat_config
from headway.config import settings as schema
from headway.config import unused
from headway.config.command import Command
from headway.config.settings import Settings
from headway.errors import InputError
from headway.report.conversation import Conversation
from headway.store import prompting, reopening
from headway.store.folder import RunFolder
from headway.store.settings import restored

_SHAPE = (*unused.SHAPE, "images")  # they decide which weights a checkpoint holds
_DRAWING = ("sampling.temperature", "sampling.top_p", "sampling.top_k", "seed")
_NO_TOOLS = (
    "The run trained with tools, an environment or an agent. A chat offers the model no tools and runs none: "
    "a call is shown as text. `headway eval` plays whole episodes."
)


def chat(target: str, settings: Mapping[str, Any], *, checkpoint: int | str, greedy: bool, verbose: bool) -> None:
    """Talk to a run's checkpoint or to a model, on standard input and output, until the input ends.

    `settings` override those that the run or the export brings. Raises as `headway.evaluate` does.
    """
    path = Path(target).expanduser().absolute()
    is_run = (path / "run.json").exists()
    given, warnings = _with_an_effect(settings, greedy=greedy)
    if is_run:
        folder = RunFolder.existing(path)
        own = _of_run(folder)
        if prompting.has_tools(folder.settings()):
            warnings.append(_NO_TOOLS)
    else:
        if "model" in given:
            raise InputError(f"Both {target} and --model name the model. --model is for a run whose model has moved.")
        if checkpoint != "last":
            warnings.append(f"checkpoint has no effect, because {target} is a model and not a run.")
        own = schema.overlay({}, {"model": target})
        if path.name == "final" and (path.parent / "run.json").exists():
            own |= prompting.of_run(RunFolder.existing(path.parent))

    merged = restored(schema.overlay(own, given))
    command = Command(
        name="chat",
        verbose=verbose,
        config=chat_config.config_of(merged),
        search_path=[],
        given=frozenset(schema.flatten(given)),
        details=chat_config.ChatDetails(settings=merged, greedy=greedy),
    )
    if is_run:
        command = at_step(command, folder, checkpoint, quiet=False)
    conversation = Conversation()
    try:
        stream = cast(TextIO, conversation.progress)
        carry_out(command, quiet=False, warnings=warnings, stream=stream, answers=conversation.answers)
    finally:
        conversation.close()


def _of_run(folder: RunFolder) -> Settings:
    """Return those of the run's settings that a chat needs. Its limit on a prompt would leave no room for history."""
    stored = folder.settings()
    tables = {name.partition(".")[0] for name in chat_config.READ} - {"max_prompt_tokens"}
    settings = {name: value for name, value in stored.items() if name in (*tables, *_SHAPE)}
    return reopening.on_this_machine(settings | {"cluster": {}}) | prompting.of_run(folder)


def _with_an_effect(settings: Mapping[str, Any], *, greedy: bool) -> tuple[Settings, list[str]]:
    """Return the settings that a chat reads, and warnings of the others. Raises InputError for an unknown name."""
    flat = schema.flatten(settings)
    if flat.get("sampling.temperature") in ("0", "0.0"):
        raise InputError("sampling.temperature must be above 0. For the likeliest tokens, give --greedy.")
    known = {name for name, _ in schema.fields()}
    if any(name not in known for name in flat):
        chat_config.config_of({"model": "-", **settings})  # the schema knows the nearest name

    warnings = []
    for why, names in {
        "a chat neither trains nor scores": [name for name in flat if not chat_config.is_read(name)],
        "of --greedy": [name for name in flat if greedy and name in _DRAWING],
    }.items():
        if names:
            warnings.append(f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect, because {why}.")

    read: Settings = {}
    for name, value in flat.items():
        table, _, key = name.partition(".")
        if chat_config.is_read(name):
            read[table] = read.get(table, {}) | {key: value} if key else value
    return read, warnings
