"""The controller's way to ask the caller something, through the keeper."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

from headway.errors import error_for
from headway.events import Finish, Question, Response
from headway.runtime.waiting import wait


class CallerLink:
    """Sends messages up, and matches each Response that comes down with its Question."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self.send = send
        self.asked_to_finish = False
        self._open: dict[str, asyncio.Future[Response]] = {}

    async def ask(self, body: object, *, what: str, whom: str, seconds: float) -> Any:
        """Return the caller's answer. Raises OverdueError, or the HeadwayError that the caller met."""
        key = uuid.uuid4().hex
        self._open[key] = asyncio.get_running_loop().create_future()
        self.send(Question(key, body))
        try:
            response = await wait(self._open[key], what=what, whom=whom, seconds=seconds)
        finally:
            del self._open[key]
        if response.refusal:
            raise error_for(response.refusal.exit_code, response.refusal.message)
        return response.value

    def hear(self, message: object) -> None:
        if isinstance(message, Finish):
            self.asked_to_finish = True
        elif isinstance(message, Response) and (waiting := self._open.get(message.key)) and not waiting.done():
            waiting.set_result(message)
