"""The first lines of every process: `python -m headway.runtime.process.boot MODULE DESCRIPTOR`."""

from __future__ import annotations

import gc
import importlib
import os
import resource
import signal
import socket
import sys
import traceback

from headway.runtime.process import tree
from headway.stacks import take

KEEPER = "headway.runtime.supervision.keeper"


def main(module: str, descriptor: str) -> None:
    """Prepare this process for supervision, then run the module's main() on the socket to the parent."""
    take.dump_on_request()
    if module == KEEPER:  # it outlives its parent just long enough to clean up, even if the job was suspended
        tree.wake_when_orphaned()
    else:
        tree.die_with_parent()
    tree.let_parent_inspect()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _set_resource_limits()
    try:
        gc.disable()  # what imports make lives for ever, and scanning it again and again costs a second
        module_main = importlib.import_module(module).main
        gc.freeze()
        gc.enable()
        module_main(socket.socket(fileno=int(descriptor)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # no thread that a library left behind may keep a failed process alive


def _set_resource_limits() -> None:
    _, largest_core = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, largest_core))  # a core dump takes minutes
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # each rank and each request to vLLM takes some
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))


if __name__ == "__main__":
    main(*sys.argv[1:])
