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

_TAIL = 2 << 20  # bytes of the latest output, kept for the diagnosis
_GRACE = 5  # times --stall, for a job that prints nothing but is seen to be working
_TERM_SECONDS = 5.0
_STDOUT = 1
_STDERR = 2
_FORWARDED_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """The options of `headway watch`: what counts as progress, and what to do without it."""

    stall: float  # seconds without progress
    restarts: int
    resume: Sequence[str]  # added to the command from the second start on
    pattern: re.Pattern[str] | None  # a new match of this in the output is progress
    file: Path | None  # a change to this is progress; with neither, any new output is
    reports: Path  # the folder for diagnoses and dumps


def watch(command: Sequence[str], rules: Rules) -> int:
    """Return the command's exit code, negative for a signal. Raises GaveUpError when it hangs once too often."""
    tree.adopt_orphans()
    for attempt in range(rules.restarts + 1):
        watched = _Watched([*command, *rules.resume] if attempt else command, rules)
        finding = watched.follow()
        if finding is None:
            return watched.process.returncode
        if attempt == rules.restarts or watched.signalled:
            break
        _say(f"Restarting it ({attempt + 1} of {rules.restarts}).")
    assert finding
    raise GaveUpError(
        f"The command hung ({finding.verdict}) after {attempt} restarts. The reports are in {rules.reports}"
    )


class _Watched:
    """One start of the command, whose output passes through this process.

    The command keeps our standard input and process group, so the terminal's keys and prompts reach it directly.
    """

    def __init__(self, command: Sequence[str], rules: Rules) -> None:
        self._rules = rules
        self._tail = bytearray()
        self.signalled = False  # whether we were told to stop, so that it must not be restarted
        self._dumps = rules.reports.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        out_reader, out_writer = _channel(_STDOUT)
        err_reader, err_writer = _channel(_STDERR)
        self._readers = {
            out_reader: (_STDOUT, Novelty(rules.pattern)),
            err_reader: (_STDERR, Novelty(rules.pattern)),
        }
        try:
            self._dumps.mkdir(parents=True, exist_ok=True)
            self.process = subprocess.Popen(
                command, stdout=out_writer, stderr=err_writer, env=self._environment(), preexec_fn=tree.die_with_parent
            )
        except OSError as error:
            self._tidy()
            raise InputError(f"{error.filename or command[0]}: {error.strerror}.") from None
        os.close(out_writer)
        os.close(err_writer)
        for number in _FORWARDED_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._forward)
        started = now()
        self._progress_at = started
        self._printed_at = started
        self._reaped_at = started
        self._file_state = self._look_at_file()

    def follow(self) -> Finding | None:
        """Return None once the command has exited, or the diagnosis once it has hung and been ended."""
        while True:
            try:
                block(
                    self._attend,
                    what="progress",
                    whom="the command",
                    seconds=self._rules.stall,
                    moved=lambda: self._progress_at,
                    ceiling=math.inf,  # this is the whole job
                    readable=list(self._readers),
                )
            except OverdueError:
                if finding := self._end_if_hung():
                    return finding
            if self.process.poll() is not None:
                self._attend()
                self._tidy()
                return None

    def _end_if_hung(self) -> Finding | None:
        """Diagnose a command that has stalled. Unless it turns out to be fine, end it and return the finding."""
        rules = self._rules
        stalled_since = self._progress_at
        case, finding = self._examine()
        self._attend()  # the examination takes seconds, in which it may have gone on
        within_grace = not (rules.pattern or rules.file) and now() - stalled_since < _GRACE * rules.stall
        if self.process.poll() is not None or self._progress_at != stalled_since:
            return None
        if finding.verdict == "healthy" and within_grace:
            return None
        self._end(case, finding, now() - stalled_since)
        return finding

    def _attend(self) -> bool:
        """Pass output on and look for progress. Return whether the command has exited or closed a stream."""
        exited = self.process.poll() is not None
        closed = False
        for reader in list(self._readers):
            if not self._relay(reader):
                os.close(reader)
                del self._readers[reader]
                closed = True
        file_state = self._look_at_file()
        if file_state != self._file_state:
            self._file_state = file_state
            self._progress_at = now()
        if now() > self._reaped_at + _TERM_SECONDS:  # as subreaper, we inherit whatever the command's processes abandon
            self._reaped_at = now()
            tree.reap_orphans(spare=self.process.pid)
        return exited or closed

    def _relay(self, reader: int) -> bool:
        """Pass on what one stream holds now, and return whether the stream is still open."""
        target, novelty = self._readers[reader]
        output_counts = self._rules.pattern or not self._rules.file
        for _ in range(64):
            try:
                data = os.read(reader, 1 << 16)
            except BlockingIOError:
                break
            except OSError:
                return False
            if not data:
                return False
            if not _pass_on(target, data):  # our own reader has gone: let the command find that out
                return False
            self._tail += data
            del self._tail[:-_TAIL]
            self._printed_at = now()
            if output_counts and novelty.hear(data):
                self._progress_at = now()
        return True

    def _look_at_file(self) -> tuple[int, int] | None:
        """Return the progress file's time of change and size, if there is such a file."""
        if not self._rules.file:
            return None
        try:
            stat = self._rules.file.stat()
        except OSError:
            return None
        return stat.st_mtime_ns, stat.st_size

    def _examine(self) -> tuple[Case, Finding]:
        case = Case(repeating=self._printed_at - self._progress_at > self._rules.stall / 2)
        for pipe in self._dumps.glob("*.pipe"):  # NCCL's ranks dump their flight recorders when told to
            with contextlib.suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w") as file:
                file.write("1\n")
        live.examine(case, os.getpid(), min(3.0, self._rules.stall), read_logs=False)
        signs.scan(case, self._tail.decode(errors="replace"), "its output", 1, None)
        sources.add(case, str(self._dumps))
        return case, diagnose(case)

    def _end(self, case: Case, finding: Finding, seconds: float) -> None:
        """Show and save the diagnosis, then end the command."""
        report = self._dumps / "report.md"
        _say(f"No progress for {duration(seconds)}.\n{showing.as_text(finding, case)}")
        try:
            report.write_text(showing.as_markdown(finding, case) + "\n", encoding="utf-8")
            _say(f"Saved {report}")
        except OSError as error:
            _say(f"{report} could not be saved: {error.strerror}.")
        self._stop_processes()

    def _stop_processes(self) -> None:
        """Ask all of the command's processes to exit, and kill those that do not."""

        def living() -> list[psutil.Process]:
            self._attend()
            return [member for member in tree.descendants(os.getpid()) if tree.is_alive(member)]

        for number in (signal.SIGTERM, signal.SIGCONT):
            tree.send(living(), number)
        with contextlib.suppress(OverdueError):
            block(lambda: not living(), what="their exit", whom="the command's processes", seconds=_TERM_SECONDS)
        with contextlib.suppress(OverdueError):
            block(lambda: tree.kill(living()), what="their exit", whom="the command's processes", seconds=_TERM_SECONDS)
        self.process.poll()
        tree.reap_orphans(spare=None)
        while self._readers:
            reader, _ = self._readers.popitem()
            os.close(reader)

    def _forward(self, number: int, _: object) -> None:
        """Pass a signal, or the terminal's new size, on to the command."""
        if number == signal.SIGWINCH:
            for reader, (target, _novelty) in self._readers.items():
                with contextlib.suppress(termios.error):
                    termios.tcsetwinsize(reader, termios.tcgetwinsize(target))
            return
        if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            self.signalled = True
        with contextlib.suppress(OSError):
            if number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(0) == os.getpgrp():
                return  # the terminal has sent it to the command too
        self.process.send_signal(number)

    def _environment(self) -> dict[str, str]:
        """Return the command's environment, with torch's flight recorder on. The user's own variables win."""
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
    """Write all of the data to the target, and return whether that worked.

    A reader that is slow holds the command up, as it would without us. Our clock stands still meanwhile.
    """
    try:
        while data:
            written = os.write(target, data)
            data = data[written:]
    except OSError:
        return False
    return True


def _say(text: str) -> None:
    _pass_on(_STDERR, f"\nheadway watch: {text}\n".encode(sys.stderr.encoding or "utf-8", "backslashreplace"))
