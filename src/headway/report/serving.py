"""Serve the report over HTTP, so that it follows a live run. The server only reads."""

from __future__ import annotations

import ipaddress
import itertools
import json
from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from headway.errors import HeadwayError, InputError
from headway.report import digest, page, replies
from headway.runtime.waiting import offload, pause, wait
from headway.store.run import Run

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
    def overviews(seen: Sequence[str] = ()) -> list[digest.Json]:
        seen_by_run = itertools.chain(seen, itertools.repeat(""))
        each = zip(runs, digest.names(runs), seen_by_run, strict=False)
        return [digest.overview(run, name, run_seen) for run, name, run_seen in each]

    async def respond(make: Callable[[], str], kind: str = "application/json") -> web.Response:
        try:
            text = await offload(make, what="the run's files", seconds=_SECONDS)
        except (HeadwayError, OSError) as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        return web.Response(text=text, content_type=kind, headers=headers)

    async def index(_: web.Request) -> web.Response:
        return await respond(lambda: page.render(overviews(), live=True), "text/html")

    async def updates(request: web.Request) -> web.Response:
        """Answer with every run whole, or given a `seen` for each, with what is new."""
        seen = request.query.getall("seen", [])
        return await respond(lambda: json.dumps(overviews(seen), separators=(",", ":")))

    async def groups(request: web.Request) -> web.Response:
        number = int(request.match_info["run"])
        step = int(request.match_info["step"])
        if number >= len(runs):
            raise web.HTTPNotFound
        held_out = request.match_info["kind"] == "eval"
        return await respond(lambda: json.dumps(replies.of_step(runs[number], step, held_out=held_out)))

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
    return application


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
