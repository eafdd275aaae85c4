"""What faults cost with the real model, and what TRL does under them: `python -m bench.faults [ours] [trl]`."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import headway
from bench import rewards, workloads

TRL_SECONDS = 120


def until(ready, seconds=600):
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            sys.exit("The run is not getting on.")
        time.sleep(0.2)


def ours(folder: Path) -> None:
    """Measure what safety costs on `short`, then kill the learner."""
    command = psutil.Popen([*workloads.command(folder, "short", 8), "--quiet"])
    until((folder / "short" / "metrics.jsonl").exists)
    run = headway.open_run(folder / "short")

    def learner() -> dict:
        return next((process for process in run.status()["processes"] if process["role"] == "learner"), {})

    def others_cpu() -> float:
        pid = learner()["pid"]
        return sum(sum(p.cpu_times()[:2]) for p in [command, *command.children(recursive=True)] if p.pid != pid)

    before, began = others_cpu(), time.monotonic()
    until(lambda: run.step >= 5)
    supervision = (others_cpu() - before) / (time.monotonic() - began)
    lines = run.metrics()[1:]
    seconds, work = (
        sum(line[f"{part}seconds"] for line in lines for part in parts) for parts in ([""], ["sample_", "learn_"])
    )
    first_save, interval = lines[0]["save_seconds"], max(100 * lines[0]["save_seconds"], seconds / len(lines))
    print(f"Supervisors, controller and reward process: {supervision:.2%} of one core, of {psutil.cpu_count()}.")
    print(f"Scoring, journal and checkpoints: {1 - work / seconds:.2%} of steps 2 to 5, which take {seconds:.1f} s.")
    print(f"A checkpoint takes {first_save:.2f} s, so one is written every {interval:.0f} s.")

    victim, killed_at = learner()["pid"], time.monotonic()
    os.kill(victim, signal.SIGKILL)
    until(lambda: learner().get("pid") != victim and learner().get("doing") in ("learning", "sampling"))
    print(f"After a SIGKILL, a new learner is at work in {time.monotonic() - killed_at:.1f} s", end="", flush=True)
    until(lambda: run.step >= 6)
    print(f", and the next step is finished in {time.monotonic() - killed_at:.1f} s.", flush=True)
    command.terminate()
    command.wait(30)


def trl(folder: Path) -> None:
    """The runs go side by side; each gets its time from the moment its reward misbehaves."""
    trainers = {}
    for fault in rewards.FAULTS:
        command = [sys.executable, "-m", "bench.trl_baseline", str(folder), "sums", "--steps=2", f"--fault={fault}"]
        with (folder / fault).open("w") as log:
            trainer = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
            )
        until(lambda fault=fault: rewards.STRUCK in (folder / fault).read_text())
        trainers[fault] = trainer, time.monotonic()
    print("\n| the reward | TRL |\n|---|---|")
    for fault, (trainer, struck_at) in trainers.items():
        try:
            outcome = f"exits with code {trainer.wait(max(0.1, struck_at + TRL_SECONDS - time.monotonic()))}"
        except subprocess.TimeoutExpired:
            outcome = f"still running after {TRL_SECONDS} s"
            trainer.kill()
        last = (folder / fault).read_text().rpartition(rewards.STRUCK)[2].strip().rpartition("\n")[2]
        print(f"| {fault} | {outcome}; last output: {last[:80]!r} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        workloads.write(Path(scratch))
        for name in sys.argv[1:] or ["ours", "trl"]:
            {"ours": ours, "trl": trl}[name](Path(scratch))
