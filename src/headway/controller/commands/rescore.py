"""What the controller does for `rescore`."""

from __future__ import annotations

from headway.controller.commands.context import Context
from headway.events import Outcome


async def rescore(context: Context) -> Outcome:
    raise NotImplementedError
