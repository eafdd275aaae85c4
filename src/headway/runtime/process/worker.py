"""The inside of a worker: take one request, report progress, answer."""

from __future__ import annotations

import itertools
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from headway.events import Answer, Heartbeat, ProgressReport, Secret
from headway.runtime.process.channel import Channel
from headway.runtime.waiting import block, stand_by
from headway.utils import progress
from headway.utils.text import is_secret_variable

PULSE_SECONDS = 0.4  # between progress reports
SPARSENESS = "HEADWAY_SPARSENESS"  # the variable that holds `Launch.sparseness`
_PARENT_SECONDS = 24 * 3600.0  # a last resort: the keeper deals with a silent controller long before


def serve(
    connection: socket.socket,
    handle: Callable[[Any], object],
    collectives: Callable[[], int] | None = None,
    *,
    runs_user_code: bool = False,
) -> None:
    """Answer requests until the controller hangs up.

    If `collectives` is given, a side thread sends the count that it returns in heartbeats. With `runs_user_code`, the
    parent is told of each secret that is put into the environment.
    """
    sending = threading.Lock()
    channel = Channel(connection)
    requests = deque[object]()
    pid = os.getpid()
    last_report = 0.0
    sparseness = int(os.environ.get(SPARSENESS, 1))

    def send(message: object) -> None:
        if os.getpid() != pid:
            os._exit(0)  # a fork made by the user's code has wandered back here
        with sending:
            channel.send(message)
            if channel.backlog:
                whom = "the controller"
                block(channel.flush, what="room", whom=whom, seconds=_PARENT_SECONDS, writable=[channel.descriptor])

    def beat(count: Callable[[], int]) -> None:
        looks = itertools.count()

        def hung_up() -> bool:
            if next(looks) % sparseness == 0:
                send(Heartbeat(count()))
            return channel.closed

        stand_by(hung_up)

    def report(doing: str, pace: progress.Pace, changed: bool) -> None:
        nonlocal last_report
        if changed or time.monotonic() - last_report > PULSE_SECONDS * sparseness:
            last_report = time.monotonic()
            send(ProgressReport(doing, pace))

    def asked() -> bool:
        requests.extend(channel.take())
        progress.tick()
        return bool(requests) or channel.closed

    def tell_of_secrets(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.putenv" and os.getpid() == pid:
            name, value = map(os.fsdecode, arguments)
            if is_secret_variable(name, value):
                send(Secret(value))

    if runs_user_code:
        sys.addaudithook(tell_of_secrets)
    progress.report_to(report)
    if collectives:
        threading.Thread(target=beat, args=[collectives], name="heartbeat", daemon=True).start()
    with progress.phase("waiting for a request from the controller"):
        while True:
            stand_by(asked, readable=[channel.descriptor])
            if not requests:
                return
            send(Answer(handle(requests.popleft())))
