"""A whole command in the test's own process: the real caller, controller and learner, with no keeper between them.

A real launch spends most of its time importing torch. Use this unless the test is about processes.
User code still runs in processes of its own.
"""

import asyncio
import contextlib
import io
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from headway.cli import main as cli
from headway.controller import main as controller
from headway.events import ProcessState
from headway.learner.worker import LearnerWorker
from headway.runtime.launch import launcher
from headway.runtime.process.supervised import Supervised
from headway.runtime.supervision import caller
from headway.runtime.supervision.caller_link import CallerLink
from headway.runtime.waiting import now
from headway.utils import text


class Learner(Supervised):
    """Answers from a thread."""

    pid = os.getpid()

    def __init__(self, launch):
        super().__init__(launch, asyncio.get_running_loop().create_future())
        self._host, self._thread = LearnerWorker(), ThreadPoolExecutor(1)

    @property
    def moved(self):
        return now()

    def states(self):
        return (ProcessState("learner", self.pid, "answering", time.time()),)

    def allow(self, seconds):
        """Nothing times it."""

    def excuse(self):
        """Nothing times it."""

    def _request(self, request, seconds):
        def done(answer):
            if self.busy and answer.exception():
                self._answer.set_exception(answer.exception())
            elif self.busy:
                self._answered(answer.result())

        asyncio.get_running_loop().run_in_executor(self._thread, self._host.answer, request).add_done_callback(done)

    def _hang_up(self, grace):
        self._thread.shutdown()
        if not self.ended.done():
            self.ended.set_result(None)


class Keeper:
    def __init__(self, launch, job, relay, *, stop_seconds):
        self._job, self._link = job, CallerLink(relay)
        self.send = self._link.hear

    async def run(self, stopped):
        return await asyncio.ensure_future(controller.run(self._job, self._link, stopped))


@contextlib.contextmanager
def running():
    """Meanwhile `headway.train`, `evaluate` and `export` run here."""
    start = launcher.LocalSite.start

    def start_here(site, launch):
        return Learner(launch) if launch.role in ("learner", "teacher") else start(site, launch)

    with (
        mock.patch.object(caller, "Supervisor", Keeper),
        mock.patch.object(launcher.LocalSite, "start", start_here),
        mock.patch.object(text, "_secrets", set()),
        mock.patch.object(sys, "path", list(sys.path)),
    ):
        yield


def command(*words):
    """Return the exit code and the output of `headway WORDS`."""
    output = io.StringIO()
    with (
        running(),
        mock.patch.object(sys, "argv", ["headway", *map(str, words)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            cli.main()
        except SystemExit as ended:
            return ended.code, output.getvalue()
