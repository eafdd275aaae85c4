"""What the controller does for `chat`."""

from __future__ import annotations

from headway.controller.commands.context import Context
from headway.events import Outcome


async def chat(context: Context) -> Outcome:
    raise NotImplementedError
