"""Start a test's learners and controllers by forking a process that has imported their libraries already.

Importing those is most of what a tiny run costs. A forked process is as real as any other: it can be killed, frozen and
inspected. But it shares its hash seed with others, and its parent is a stand-in that ends when the true one does. So
`make drills`, `make soak` and the tests marked `from_scratch` start every process afresh.

A library may read a variable as it is imported, so there is a server for each set of such variables that comes twice.
"""

import contextlib
import ctypes
import fcntl
import gc
import hashlib
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

FOLDER = "PRELOADED_FOLDER"
_IMPORTS = {
    "headway.learner.worker": """
import headway.learner.worker, transformers.models.llama.modeling_llama, torch.distributed.fsdp
with headway.models.hub_kernels.hidden():
    import bitsandbytes
""",
    "headway.controller.main": """
sys.modules["torch"] = None
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
import headway.controller.main, httpx, pandas
""",
}
_READ_AT_IMPORT = re.compile("HF_|OMP_|MKL_|(PY)?TORCH|TRANSFORMERS|USE_HUB|CUDA|SIMCUDA|PYTHON|TMPDIR|LD_")
_MARKS = ("HEADWAY_LINEAGE", "TEST_MARK")


def popen(command, *, env, stdout, pass_fds, **options):
    """Stand in for subprocess.Popen in headway.runtime.process.child."""
    module = command[-2]
    if module in _IMPORTS:
        key = json.dumps([module, {name: env[name] for name in sorted(env) if _READ_AT_IMPORT.match(name)}])
        path = Path(env[FOLDER]) / hashlib.sha256(key.encode()).hexdigest()[:12]
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            return Forked(path, command[-2:], env, stdout, pass_fds)
        with path.with_suffix(".wanted").open("a") as wishes:
            print(key, file=wishes)
    return subprocess.Popen(command, env=env, stdout=stdout, pass_fds=pass_fds, **options)


class Forked:
    def __init__(self, path, arguments, environment, output, descriptors):
        self._socket, self._code = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), None
        self._socket.connect(str(path))
        request = json.dumps([arguments, environment, os.getcwd(), descriptors]).encode()
        socket.send_fds(self._socket, [request], [output, *descriptors])
        self.pid = int(self._socket.recv(32))

    def poll(self):
        if self._code is None and select.select([self._socket], [], [], 0)[0]:
            self._code = int(self._socket.recv(32))
            self._socket.close()
        return self._code


class Servers:
    """Held by pytest's main process, so that all its workers share them."""

    def __init__(self):
        self.folder, self._started = Path(tempfile.mkdtemp()), {}  # a socket's path must be short
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._grant_wishes, daemon=True)
        self._thread.start()

    def _grant_wishes(self):
        while not self._closed.wait(0.2):
            self._start_those_wanted()

    def _start_those_wanted(self):
        for path in self.folder.glob("*.wanted"):
            if path not in self._started and len(wishes := path.read_text().splitlines()) > 1:
                module, variables = json.loads(wishes[0])
                others = {name: x for name, x in os.environ.items() if not _READ_AT_IMPORT.match(name)}
                command = [sys.executable, "-P", __file__, module, path.with_suffix("")]
                quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
                self._started[path] = subprocess.Popen(command, env=others | variables, stdin=subprocess.PIPE, **quiet)

    def close(self):
        self._closed.set()
        self._thread.join(10)
        for server in self._started.values():
            server.kill()
            server.communicate(timeout=10)
        shutil.rmtree(self.folder)


def _serve(module, path):
    """Return only in a forked process, with its arguments. The server ends with its standard input."""
    gc.disable()
    with contextlib.suppress(ModuleNotFoundError):  # the last ones are optional
        exec(_IMPORTS[module])
    for name in [name for name in sys.modules if name.partition(".")[0] == "headway"]:
        del sys.modules[name]  # each fork imports headway itself anew, with that test's faults
    gc.freeze()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                return _stand_in_as_parent(connection)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _stand_in_as_parent(connection):
    request, given, _, _ = socket.recv_fds(connection, 1 << 20, 16)
    if not (pid := os.fork()):
        connection.close()
        return _become(*json.loads(request), given)
    try:
        for descriptor in given:
            os.close(descriptor)
        connection.send(b"%d" % pid)
        if connection not in select.select([connection, os.pidfd_open(pid)], [], [])[0]:
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(arguments, environment, folder, numbers, given):
    """Take on what a process that had been started afresh would have."""
    os.setsid()
    os.chdir(folder)
    high = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 512) for descriptor in (os.open(os.devnull, os.O_RDONLY), *given)]
    os.closerange(3, 512)
    for descriptor, number in zip([high[0], high[1], *high[1:]], [0, 1, 2, *numbers], strict=True):
        os.dup2(descriptor, number)
    os.closerange(512, 512 + len(high))
    os.environ.clear()
    os.environ.update(environment)
    # A run's processes are found through /proc/PID/environ, which shows the memory that the server began with.
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    shown = "".join(f"{name}={environment[name]}\0" for name in _MARKS).encode()
    ctypes.memmove(start, shown.ljust(end - start, b"\0"), end - start)
    sys.modules["sitecustomize"].read_faults()
    return arguments


if __name__ == "__main__":
    boot_arguments = _serve(*sys.argv[1:])
    from headway.runtime.process import boot

    boot.main(*boot_arguments)
