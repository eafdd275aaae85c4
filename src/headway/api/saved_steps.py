"""Point a command at one of a run's steps."""

from __future__ import annotations

from dataclasses import replace

from headway.api.running import carry_out, search_path, stream_of
from headway.config import settings as schema
from headway.config.command import Command
from headway.errors import InputError
from headway.store import reopening
from headway.store.checkpoints import Checkpoints
from headway.store.choosing import choose
from headway.store.folder import RunFolder


def at_step(command: Command, folder: RunFolder, which: int | str, *, quiet: bool) -> Command:
    """Point the command at the checkpoint of that step, which is first made from the journal if there is none."""
    choice = choose(folder.path, which)
    saved = Checkpoints(folder.path)
    command = replace(command, checkpoint=saved.path(choice.step), step=choice.step, record=folder.record() or {})
    if not choice.saved:
        moved = {name: getattr(command.config, name) for name in command.given & {"model", "tokenizer", "device"}}
        config = schema.validate(reopening.on_this_machine(reopening.of_weights(folder, moved)))
        try:
            replay = replace(command, name="replay", config=config, search_path=search_path())
            carry_out(replay, quiet=quiet, stream=stream_of(command))
        except InputError as error:
            steps = saved.steps()
            others = f" The steps {steps} have one, and need no replay." if steps else ""
            raise InputError(
                f"Step {choice.step} has no checkpoint, and the journal could not be replayed to make one. "
                f"{error}{others}"
            ) from None
    return replace(command, warnings=choice.warnings)
