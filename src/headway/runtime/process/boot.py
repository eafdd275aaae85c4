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
    take.dump_on_request()
    if module == KEEPER:  # it outlives its parent just long enough to clean up, even if the job was suspended
        tree.wake_when_orphaned()
    else:
        tree.die_with_parent()
    tree.let_parent_inspect()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))  # a dump takes minutes
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each rank and each request to vLLM takes some
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    try:
        gc.disable()  # what imports make lives for ever, and scanning it again and again costs a second
        entrance = importlib.import_module(module).main
        gc.freeze()
        gc.enable()
        entrance(socket.socket(fileno=int(descriptor)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # no thread that a library left behind may keep a failed process alive


if __name__ == "__main__":
    main(*sys.argv[1:])
