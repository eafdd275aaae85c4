"""Tell someone that a run has given up."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence

from headway.errors import InputError
from headway.events import Notice
from headway.runtime.process import programs
from headway.runtime.waiting import OverdueError, together, wait
from headway.utils.text import shorten

SECONDS = 10.0
_DISCORD_LIMIT = 1900  # it refuses a message of over 2,000 characters


async def tell(
    news: Mapping[str, object], webhook: str | None, command: Sequence[str], relay: Callable[[object], None]
) -> None:
    """Send the news to the webhook and to the command, whichever are set.

    A failure is only a warning. It names no URL, since that may be a secret.
    """
    # Slack reads `text`. Discord reads `content`, in which a quoted "@everyone" must stay text.
    news = {**news, "content": shorten(str(news["text"]), _DISCORD_LIMIT), "allowed_mentions": {"parse": []}}

    async def post(url: str) -> str | None:
        import httpx

        from headway.runtime import http

        async def send() -> int:
            async with http.client(url, timeout=SECONDS) as client:
                response = await wait(client.post(url, json=news), what="a reply", whom="the webhook", seconds=SECONDS)
                return response.status_code

        try:
            code = await wait(send(), what="a reply", whom="the webhook", seconds=SECONDS + 1)
        except (httpx.HTTPError, httpx.InvalidURL, OverdueError) as error:
            return f"notify.webhook was not reached: {type(error).__name__}."
        except InputError as error:
            return f"notify.webhook was not reached: {error}"
        return f"notify.webhook answered {code}." if code >= 300 else None

    async def run() -> str | None:
        try:
            code, _ = await programs.run(command, what="its exit", seconds=SECONDS, stdin=json.dumps(news).encode())
        except (OSError, OverdueError) as error:
            return f"notify.command failed: {error}"
        return f"notify.command exited with code {code}." if code else None

    deliveries = []
    if webhook:
        deliveries.append(post(webhook))
    if command:
        deliveries.append(run())
    for problem in await together(deliveries):
        if problem:
            relay(Notice(problem, warning=True))
