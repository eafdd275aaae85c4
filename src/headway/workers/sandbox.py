"""Run a Python program that the model wrote, under bubblewrap and within limits. This runs in a worker.

The program sees the system's libraries and this Python's packages, read-only, and an empty /tmp. It has no network,
and none of our environment variables. Its processes have a namespace of their own, so they all die with the first.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from headway.config.sandbox import Sandbox
from headway.errors import InputError
from headway.runtime.process import tree
from headway.runtime.waiting import OverdueError, block
from headway.utils.text import shorten

_SYSTEM = (
    *(f"{root}/{name}" for root in ("", "/usr", "/usr/local") for name in ("bin", "lib", "lib64")),
    *("/usr/libexec", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache"),
)
_OF_A_PYTHON = ("bin", "lib", "lib64", "pyvenv.cfg")  # not all of its prefix, which may be the user's project
_WRITABLE = ("/tmp", "/dev/shm")
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
_LARGEST_FILE = 64 << 20
_START_SECONDS = 30.0
_OPT_OUT = 'To run the model\'s code with access to your files and network instead, set sandbox = "none".'

# The kernel limits no process of root's, so under root each program becomes a user of its own.
_LAUNCHER = """
import json, os, resource, sys
with open(int(sys.argv[1])) as file:
    job = json.load(file)
for name, most in job["limits"].items():
    resource.setrlimit(getattr(resource, name), (most, most))
if job["user"]:
    os.setgroups([])
    os.setgid(job["user"])
    os.setuid(job["user"])
sys.path += [folder for folder in job["packages"] if folder not in sys.path]
sys.argv[:] = ["program"]
sys.modules["__main__"], launcher = type(sys)("__main__"), sys.modules["__main__"]
exec(compile(job.pop("source"), "program", "exec"), vars(sys.modules["__main__"]))
"""


@dataclass(frozen=True, slots=True)
class Ran:
    """How a program ended."""

    exit_code: int
    stdout: str
    stderr: str
    over: str | None  # the limit for which it was ended, in words

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and not self.over

    @property
    def why(self) -> str:
        """One line on why it did not succeed."""
        lines = self.stderr.strip().splitlines()
        return self.over or (shorten(lines[-1], 300) if lines else f"exit code {self.exit_code}")


def require(settings: Sandbox) -> None:
    """Raise InputError unless programs can be run as the settings say."""
    if settings.name == "bubblewrap" and not shutil.which("bwrap"):
        raise InputError(
            "The model's code runs in a sandbox, and bubblewrap is not installed. "
            f"Install it, as with `apt install bubblewrap`. {_OPT_OUT}"
        )
    trial = run("pass", "", settings.model_copy(update={"seconds": _START_SECONDS}))
    if not trial.succeeded:
        raise InputError(
            f"The sandbox cannot run an empty program here: {trial.why}. It needs user namespaces, which a container "
            f"or AppArmor may forbid, and room for Python in sandbox.memory_gb. {_OPT_OUT}"
        )


def run(source: str, stdin: str, settings: Sandbox) -> Ran:
    """Run a program to its end or to a limit. None of its processes or files is left."""
    with contextlib.ExitStack() as stack:
        job, given, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
        for file, text in ((job, _job(source, settings)), (given, stdin)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        command = [sys.executable, "-I", "-c", _LAUNCHER, str(job.fileno())]
        isolated = settings.name == "bubblewrap"
        scratch = "/tmp" if isolated else stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        process = subprocess.Popen(
            [*_bubblewrap(), *command] if isolated else command,
            stdin=given,
            stdout=stdout,
            stderr=stderr,
            cwd=scratch,
            env=_ENVIRONMENT | {"HOME": scratch, "TMPDIR": scratch},
            pass_fds=[job.fileno()],
            start_new_session=True,
        )
        try:
            over = _watch(process, [stdout, stderr], settings)
        finally:
            _end(process)
        most = settings.output_kb << 10
        return Ran(process.returncode, _read(stdout, most), _read(stderr, most), over)


def _job(source: str, settings: Sandbox) -> str:
    limits = {
        "RLIMIT_DATA": int(settings.memory_gb * 2**30),
        "RLIMIT_FSIZE": max(_LARGEST_FILE, 2 * (settings.output_kb << 10)),
        "RLIMIT_NOFILE": 256,
        "RLIMIT_CORE": 0,
    }
    isolated = settings.name == "bubblewrap"
    if isolated:  # elsewhere it would count all of the user's processes
        limits["RLIMIT_NPROC"] = settings.processes + 1
    user = 2**30 + secrets.randbelow(2**29) if isolated and os.geteuid() == 0 else None
    return json.dumps({"source": source, "limits": limits, "user": user, "packages": _packages()})


def _packages() -> list[str]:
    return [folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")]


def _bubblewrap() -> Iterator[str]:
    yield shutil.which("bwrap") or "bwrap"
    yield from ("--die-with-parent", "--new-session", "--cap-drop", "ALL")
    yield from (f"--unshare-{name}" for name in ("pid", "net", "ipc", "uts", "cgroup-try"))
    yield from ("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID") if os.geteuid() == 0 else ("--unshare-user",)
    yield from ("--proc", "/proc", "--dev", "/dev")
    for folder in _WRITABLE:
        yield from ("--perms", "1777", "--tmpfs", folder)
    pythons = [str(Path(prefix, name)) for prefix in (sys.base_prefix, sys.prefix) for name in _OF_A_PYTHON]
    for path in dict.fromkeys([*_SYSTEM, *pythons, *_packages()]):
        if os.path.exists(path):
            yield from ("--dir", os.path.dirname(path), "--ro-bind", path, path)
    yield from ("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp")


def _watch(process: subprocess.Popen[bytes], outputs: list[IO[bytes]], settings: Sandbox) -> str | None:
    """Return once the program has ended or is over a limit, and say which limit."""
    over = None

    def ended() -> bool:
        nonlocal over
        exited = process.poll() is not None
        over = _limit_passed([] if exited else tree.descendants(process.pid), process.pid, outputs, settings)
        return exited or over is not None

    try:
        block(ended, what="its end", whom="the model's program", seconds=settings.seconds)
    except OverdueError:
        return f"it ran for over {settings.seconds:g} s"
    return over


def _limit_passed(
    descendants: list[psutil.Process], pid: int, outputs: list[IO[bytes]], settings: Sandbox
) -> str | None:
    if sum(os.fstat(file.fileno()).st_size for file in outputs) > settings.output_kb << 10:
        return f"it printed over {settings.output_kb} KB"
    isolated = settings.name == "bubblewrap"
    if not isolated and len(descendants) >= settings.processes:
        return f"it had over {settings.processes} processes"
    room = settings.memory_gb * 2**30
    with contextlib.suppress(OSError, psutil.Error):
        if isolated and len(descendants) > 1:  # past bubblewrap's own, so the mounts are in place
            for folder in _WRITABLE:
                usage = os.statvfs(f"/proc/{descendants[-1].pid}/root{folder}")
                room -= (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        if tree.memory_over(psutil.Process(pid), room):
            return f"it used over {settings.memory_gb:g} GB"
    return None


def _end(process: subprocess.Popen[bytes]) -> None:
    members = tree.descendants(process.pid) if process.poll() is None else []
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    tree.kill(members)

    def gone() -> bool:
        return process.poll() is not None and not any(map(tree.is_alive, members))

    block(gone, what="its exit", whom="the model's program", seconds=_START_SECONDS)


def _read(file: IO[bytes], most: int) -> str:
    file.seek(0)
    return file.read(most).decode(errors="replace")
