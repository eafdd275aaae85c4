"""The user-code process: imports the user's functions, calls them, and turns whatever they do into plain data."""

from __future__ import annotations

import contextlib
import importlib
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from headway.runtime.process import worker
from headway.utils import user_files
from headway.utils.progress import Pace, phase
from headway.workers.calls import LoadedFunction, Setup, Signature, Spec, WithFiles, WorkerCall
from headway.workers.connections import contacts
from headway.workers.failures import failure_of


def main(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # if memory runs out, the kernel should take this process before a learner
        Path("/proc/self/oom_score_adj").write_text("1000")
    contacts.listen()
    worker.serve(connection, UserCodeWorker().answer, runs_user_code=True)


class UserCodeWorker:
    """Holds the loaded functions, and answers one request at a time."""

    def __init__(self) -> None:
        self._functions: dict[str, LoadedFunction] = {}

    def answer(self, request: WithFiles) -> WithFiles:
        user_files.pin(request.files)
        return WithFiles(self._answer(request.message), user_files.newly_pinned())

    def _answer(self, request: Setup | WorkerCall) -> object:
        try:
            if isinstance(request, Setup):
                return self._set_up(request)
            with phase(f"running {request.name}"), contacts.calling(request.name):
                return request.run(self._functions)
        except BaseException as error:  # SystemExit and KeyboardInterrupt are the user's code failing too
            if isinstance(request, Setup):
                return failure_of(error, None)
            return failure_of(error, request.given, request.keywords(self._functions))

    def _set_up(self, setup: Setup) -> dict[str, Signature]:
        for module in setup.call_modules:
            with phase(f"importing {module}", Pace.PATIENT):
                importlib.import_module(module)
        sys.path[:0] = setup.search_path
        self._load_all(setup.functions)
        if any(function.signature.takes("environments") for function in self._functions.values()):
            self._load_all(setup.environments)
        user_files.ignore_files_after(setup.began)
        return {name: function.signature for name, function in self._functions.items()}

    def _load_all(self, specs: Mapping[str, Spec]) -> None:
        for name, spec in specs.items():
            with phase(f"importing {name}", Pace.PATIENT):
                self._functions[name] = spec.load(name)
