import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from headway.doctor.novelty import Novelty

WATCH = [sys.executable, "-m", "headway", "watch"]


def watch(folder, *words, **options):
    return subprocess.run([*WATCH, *map(str, words)], cwd=folder, capture_output=True, timeout=240, **options)


def python(script):
    return "--", sys.executable, "-c", f"import os, signal, subprocess, sys, time\n{script}"


@pytest.mark.parametrize(("ending", "code"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), signal.SIGTERM)", -15)])
def test_output_input_and_exit_code_are_intact(tmp_path, ending, code):
    script = (
        f"os.write(1, sys.stdin.buffer.read() * 99999); os.write(2, os.environb[b'TORCH_FR_BUFFER_SIZE']); {ending}"
    )
    done = watch(tmp_path, *python(script), input=b"\xff\r\n")
    assert (done.returncode, done.stdout, done.stderr) == (code, b"\xff\r\n" * 99999, b"2000")
    assert list(tmp_path.iterdir()) == []


def test_a_terminal_stays_a_terminal_and_signals_pass(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 123))
    script = "signal.signal(15, lambda *_: sys.exit(5)); print(os.get_terminal_size(1), os.isatty(2)); time.sleep(99)"
    watcher = subprocess.Popen([*WATCH, *python(script)], cwd=tmp_path, stdout=theirs, stderr=theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert terminal.readline() == b"os.terminal_size(columns=123, lines=40) True\r\n"
        watcher.terminate()
        assert watcher.wait(60) == 5
    os.close(theirs)


def test_output_that_only_repeats_is_a_hang_and_the_whole_tree_ends(tmp_path):
    script = (
        "subprocess.run('setsid sleep 999 & echo $! >> pids', shell=True); signal.signal(15, signal.SIG_IGN)\n"
        "for n in range(9999): print(time.time(), f'GET /health 200 from port {n}'); time.sleep(0.1)"
    )
    done = watch(tmp_path, "--stall", 2, "--restarts", 1, *python(script))
    assert (done.returncode, done.stderr.count(b"No progress for")) == (3, 2)
    assert len(list(tmp_path.glob("headway-watch/*/report.md"))) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_a_file_can_define_progress(tmp_path):
    script = "for n in range(25): open('beat', 'a').write('.'); time.sleep(0.3)"
    assert watch(tmp_path, "--stall", 3, "--restarts", 0, "--progress-file", "beat", *python(script)).returncode == 0


@pytest.mark.parametrize(
    ("line", "pattern", "progress"),
    [
        ("\r 5%|██  | {n}/100 [00:{n}<09:00, 1.5s/it]", None, True),
        ("{{'loss': 0.{n}, 'epoch': 0.1}}\n", None, True),
        ("\r 5%|██  | 5/100 [00:{n}<09:00, 1.{n}s/it]", None, False),
        ("12/25/2026 10:00:{n} Avg generation throughput: 0.0 tokens/s, Running: 3 reqs\n", None, False),
        ("Retrying request, attempt {n}/99\n", None, False),
        ("eval {n}/99, saved at 7\n", r"saved at \d+", False),
        ("saved at {n}\n", r"saved at \d+", True),
    ],
)
def test_what_counts_as_progress(line, pattern, progress):
    novelty = Novelty(pattern and re.compile(pattern))
    assert [novelty.hear(line.format(n=n).encode()) for n in range(11, 15)] == [True, *[progress] * 3]


@pytest.mark.slow
def test_a_real_trl_run_is_taken_through_a_hang_to_its_end(tmp_path, tiny):
    job = ("--", sys.executable, Path(__file__).with_name("trl_job.py"), tiny(), "regex")
    done = watch(tmp_path, "--stall", 15, "--resume-args=--resume", *job, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out" / "checkpoint-4").is_dir()
    (report,) = tmp_path.glob("headway-watch/*/report.md")
    assert "user-code-busy (high confidence)" in report.read_text()
