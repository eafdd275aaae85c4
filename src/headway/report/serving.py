"""Serve the report over HTTP, so that it follows a live run. The server only reads."""

from __future__ import annotations

import ipaddress
import json
import re
from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from headway.errors import HeadwayError, InputError
from headway.report import digest, finding, page, replies
from headway.run import Run
from headway.runtime.waiting import offload, pause, wait

_SECONDS = 60.0


async def serve(runs: Sequence[Run], host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until cancelled. `announce` gets the URL once the server listens. Raises InputError if it cannot."""
    runner = web.AppRunner(_application(runs, host), access_log=None, shutdown_timeout=0.1)
    await wait(runner.setup(), what="its start", whom="the server", seconds=_SECONDS)
    try:
        try:
            await wait(web.TCPSite(runner, host, port).start(), what="a port", whom=host, seconds=_SECONDS)
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
        address, port = runner.addresses[0][:2]
        if ":" in address:  # IPv6
            address = f"[{address}]"
        announce(f"http://{address}:{port}/")
        while True:
            await pause(_SECONDS)
    finally:
        await wait(runner.cleanup(), what="its shutdown", whom="the server", seconds=_SECONDS)


def _application(runs: Sequence[Run], host: str) -> web.Application:
    async def respond(make: Callable[[], str], kind: str = "application/json") -> web.Response:
        try:
            text = await offload(make, what="the run's files", seconds=_SECONDS)
        except (HeadwayError, OSError) as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        return web.Response(text=text, content_type=kind, headers=headers)

    async def index(_: web.Request) -> web.Response:
        return await respond(lambda: page.render(digest.overviews(runs), live=True), "text/html")

    async def updates(request: web.Request) -> web.Response:
        """Answer with every run whole, or given a `seen` for each, with what is new."""
        seen = request.query.getall("seen", [])
        return await respond(lambda: json.dumps(digest.overviews(runs, seen), separators=(",", ":")))

    def run_of(request: web.Request) -> Run:
        number = int(request.match_info["run"])
        if number >= len(runs):
            raise web.HTTPNotFound
        return runs[number]

    async def groups(request: web.Request) -> web.Response:
        """Answer with a step's groups. The one whose number is `prompt` is among them, however many there are."""
        run = run_of(request)
        step = int(request.match_info["step"])
        held_out = request.match_info["kind"] == "eval"
        prompt = request.query.get("prompt", "")
        wanted = int(prompt) if re.fullmatch(r"\d{1,12}", prompt) else None
        return await respond(lambda: json.dumps(replies.of_step(run, step, held_out=held_out, wanted=wanted)))

    async def find(request: web.Request) -> web.Response:
        run = run_of(request)
        what = request.match_info["what"]
        text = request.query.get("text", "")
        if what == "text" and not 0 < len(text) <= finding.LONGEST_QUERY:
            raise web.HTTPBadRequest(text=f"Search for a text of 1 to {finding.LONGEST_QUERY} characters.")
        oldest_first = request.query.get("order") == "oldest"
        start = finding.Cursor.parse(request.query.get("start", ""))
        return await respond(
            lambda: json.dumps(finding.find(run, what, text=text, oldest_first=oldest_first, start=start))
        )

    @web.middleware
    async def check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse a request unless it is addressed to an IP address, localhost or `host`.

        Another site could point a name of its own at this machine, and so read the run through a browser.
        """
        name = request.url.host or ""
        if not _is_ip_address(name) and name not in ("localhost", host):
            raise web.HTTPForbidden(text="Open this page by its address, or give this name as --host.")
        return await handler(request)

    application = web.Application(middlewares=[check_host])
    one_step = r"/groups/{run:\d{1,4}}/{kind:train|eval}/{step:\d{1,12}}"
    application.add_routes([web.get("/", index), web.get("/runs", updates), web.get(one_step, groups)])
    application.add_routes([web.get(r"/find/{run:\d{1,4}}/{what:text|best|worst|failed}", find)])
    return application


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
