"""`headway watch`: run any command as it would run anyway, and when it stops making progress, explain and end it."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from headway.doctor import live, showing, signs, sources
from headway.doctor.case import Case, Finding
from headway.doctor.diagnosis import diagnose
from headway.doctor.novelty import Novelty
from headway.errors import GaveUpError, InputError
from headway.runtime.process import tree
from headway.runtime.waiting import OverdueError, block, now
from headway.utils.text import duration

_TAIL = 2 << 20
_GRACE = 5  # times --stall, for a job that prints nothing but is seen to be working
_TERM_SECONDS = 5.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    stall: float
    restarts: int
    resume: Sequence[str]  # added to the command from the second start on
    pattern: re.Pattern[str] | None
    file: Path | None
    reports: Path


def watch(command: Sequence[str], rules: Rules) -> int:
    """Return the command's exit code, negative for a signal. Raises GaveUpError when it hangs once too often."""
    tree.adopt_orphans()
    for attempt in range(rules.restarts + 1):
        watched = _Watched([*command, *rules.resume] if attempt else command, rules)
        if (finding := watched.follow()) is None:
            return watched.process.returncode
        if attempt < rules.restarts and not watched.signalled:
            _say(f"Restarting it ({attempt + 1} of {rules.restarts}).")
        else:
            break
    assert finding
    raise GaveUpError(
        f"The command hung ({finding.verdict}) after {attempt} restarts. The reports are in {rules.reports}"
    )


class _Watched:
    """The command keeps our standard input and process group, so the terminal's keys and prompts reach it directly."""

    def __init__(self, command: Sequence[str], rules: Rules) -> None:
        self._rules, self._tail, self.signalled = rules, bytearray(), False
        self._dumps = rules.reports.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        ends = {target: _channel(target) for target in (1, 2)}
        self._readers = {reader: (target, Novelty(rules.pattern)) for target, (reader, _) in ends.items()}
        try:
            self._dumps.mkdir(parents=True, exist_ok=True)
            self.process = subprocess.Popen(
                command, stdout=ends[1][1], stderr=ends[2][1], env=self._environment(), preexec_fn=tree.die_with_parent
            )
        except OSError as error:
            self._tidy()
            raise InputError(f"{error.filename or command[0]}: {error.strerror}.") from None
        for _, writer in ends.values():
            os.close(writer)
        for number in (
            signal.SIGINT,
            signal.SIGTERM,
            signal.SIGHUP,
            signal.SIGQUIT,
            signal.SIGUSR1,
            signal.SIGUSR2,
            signal.SIGWINCH,
        ):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._forward)
        self._moved = self._printed = self._reaped = now()
        self._file_state = self._look_at_file()

    def follow(self) -> Finding | None:
        """Return None once the command has exited, or the diagnosis once it has hung and been ended."""
        rules = self._rules
        while True:
            try:
                block(
                    self._attend,
                    what="progress",
                    whom="the command",
                    seconds=rules.stall,
                    moved=lambda: self._moved,
                    ceiling=math.inf,  # this is the whole job
                    readable=list(self._readers),
                )
            except OverdueError:
                stood, case, finding = self._moved, *self._examine()
                self._attend()
                lenient = not (rules.pattern or rules.file) and now() - stood < _GRACE * rules.stall
                if (
                    self.process.poll() is None
                    and self._moved == stood
                    and not (finding.verdict == "healthy" and lenient)
                ):
                    self._end(case, finding, now() - stood)
                    return finding
            if self.process.poll() is not None:
                self._attend()
                self._tidy()
                return None

    def _attend(self) -> bool:
        """Pass output on, and return whether something has ended."""
        exited, closed = self.process.poll() is not None, False
        for reader, (target, novelty) in list(self._readers.items()):
            for _ in range(64):
                try:
                    data = os.read(reader, 1 << 16)
                except BlockingIOError:
                    break
                except OSError:
                    data = b""
                if not (data and _pass_on(target, data)):  # if our reader has gone, let the command find that out
                    os.close(reader)
                    del self._readers[reader]
                    closed = True
                    break
                self._tail += data
                del self._tail[:-_TAIL]
                self._printed = now()
                if (self._rules.pattern or not self._rules.file) and novelty.hear(data):
                    self._moved = now()
        if (state := self._look_at_file()) != self._file_state:
            self._file_state, self._moved = state, now()
        if now() > self._reaped + _TERM_SECONDS:  # as subreaper, we inherit whatever the command's processes abandon
            self._reaped = now()
            tree.reap_orphans(spare=self.process.pid)
        return exited or closed

    def _look_at_file(self) -> object:
        with contextlib.suppress(OSError):
            return self._rules.file and (found := self._rules.file.stat()) and (found.st_mtime_ns, found.st_size)
        return None

    def _examine(self) -> tuple[Case, Finding]:
        case = Case(repeating=self._printed - self._moved > self._rules.stall / 2)
        for pipe in self._dumps.glob("*.pipe"):  # NCCL's ranks dump their flight recorders when told to
            with contextlib.suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w") as file:
                file.write("1\n")
        live.examine(case, os.getpid(), min(3.0, self._rules.stall), read_logs=False)
        signs.scan(case, self._tail.decode(errors="replace"), "its output", 1, None)
        sources.add(case, str(self._dumps))
        return case, diagnose(case)

    def _end(self, case: Case, finding: Finding, seconds: float) -> None:
        report = self._dumps / "report.md"
        _say(f"No progress for {duration(seconds)}.\n{showing.as_text(finding, case)}")
        try:
            report.write_text(showing.as_markdown(finding, case) + "\n", encoding="utf-8")
            _say(f"Saved {report}")
        except OSError as error:
            _say(f"{report} could not be saved: {error.strerror}.")

        def living() -> list[psutil.Process]:
            self._attend()
            return [member for member in tree.descendants(os.getpid()) if tree.is_alive(member)]

        for number in (signal.SIGTERM, signal.SIGCONT):
            tree.send(living(), number)
        for done in (lambda: not living(), lambda: tree.kill(living())):
            with contextlib.suppress(OverdueError):
                block(done, what="their exit", whom="the command's processes", seconds=_TERM_SECONDS)
        self.process.poll()
        tree.reap_orphans(spare=None)
        while self._readers:
            os.close(self._readers.popitem()[0])

    def _forward(self, number: int, _: object) -> None:
        if number == signal.SIGWINCH:
            for reader, (target, _novelty) in self._readers.items():
                with contextlib.suppress(termios.error):
                    termios.tcsetwinsize(reader, termios.tcgetwinsize(target))
            return
        self.signalled |= number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        with contextlib.suppress(OSError):
            if number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(0) == os.getpgrp():
                return  # the terminal has sent it to the command too
        self.process.send_signal(number)

    def _environment(self) -> dict[str, str]:
        trace = str(self._dumps / "trace_")
        ours = {
            "PYTHONUNBUFFERED": "1",  # or else a pipe would hold its output back
            "TORCH_FR_BUFFER_SIZE": "2000",
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
            "TORCH_FR_DUMP_TEMP_FILE": trace,
            "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": trace,
            "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000",  # these two are older torch's names
            "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": trace,
        }
        return ours | os.environ

    def _tidy(self) -> None:
        """Leave nothing behind but reports and dumps."""
        with contextlib.suppress(OSError):
            for pipe in self._dumps.glob("*.pipe"):
                pipe.unlink()
            self._dumps.rmdir()
            self._dumps.parent.rmdir()


def _channel(target: int) -> tuple[int, int]:
    """Return a reader and a writer. The writer is a terminal if the target is."""
    reader, writer = os.openpty() if os.isatty(target) else os.pipe()
    if os.isatty(target):
        tty.setraw(writer)
        termios.tcsetwinsize(writer, termios.tcgetwinsize(target))
    os.set_blocking(reader, False)
    return reader, writer


def _pass_on(target: int, data: bytes) -> bool:
    """A reader that is slow holds the command up, as it would without us. Our clock stands still meanwhile."""
    try:
        while data:
            data = data[os.write(target, data) :]
    except OSError:
        return False
    return True


def _say(text: str) -> None:
    _pass_on(2, f"\nheadway watch: {text}\n".encode(sys.stderr.encoding or "utf-8", "backslashreplace"))
