"""headway beside TRL, one after the other on this machine: `python -m bench.speed [short long sums]`."""

import argparse
import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import headway
from bench import workloads
from headway.model.devices import choose_dtype

LONGEST_RUN = 3600
# TRL gets the same huge pages that headway gives its learner.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


def measure(command: list[str], interval: float = 2) -> tuple[str, float]:
    """Run a trainer, and return its output and the peak of its processes' summed PSS in GB."""
    with tempfile.TemporaryFile("w+") as output:
        trainer = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | ENVIRONMENT)
        peak, deadline = 0, time.monotonic() + LONGEST_RUN
        while trainer.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [trainer, *trainer.children(recursive=True)]))
            time.sleep(interval)  # a reading stalls the trainer, and neither gives freed memory back
        if trainer.poll() is None:
            trainer.kill()
        output.seek(0)
        text = output.read()
    if trainer.returncode != 0:
        sys.exit(f"{command} failed:\n{text[-3000:]}")
    return text, peak / 1e9


def compare(folder: Path, name: str, steps: int, trl_dtypes: list[str]) -> None:
    _, memory = measure(workloads.command(folder, name, steps))
    lines = headway.open_run(folder / name).metrics()[1:]
    ours = {
        key: statistics.median(line[key] for line in lines) for key in ("seconds", "sample_seconds", "learn_seconds")
    }
    tokens = statistics.mean(line["completion_tokens"] for line in lines)
    theirs = []
    for dtype in trl_dtypes:
        command = [
            sys.executable,
            "-m",
            "bench.trl_baseline",
            str(folder),
            name,
            f"--steps={steps}",
            f"--dtype={dtype}",
        ]
        text, peak = measure(command)
        theirs.append(json.loads(text.splitlines()[-1]) | {"memory": peak, "dtype": dtype})
    trl = min(theirs, key=lambda result: result["seconds"])
    print(
        f"| `{name}` | {trl['seconds']:.1f} ({trl['dtype']}) | {ours['seconds']:.1f} "
        f"({ours['sample_seconds']:.1f} + {ours['learn_seconds']:.1f}) | **{trl['seconds'] / ours['seconds']:.1f}×** "
        f"| {trl['memory']:.1f} | {memory:.1f} | {trl['tokens']:.0f} | {tokens:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS))
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--both-dtypes", action="store_true", help="time TRL in both precisions, and keep the faster")
    args = parser.parse_args()
    native = str(choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
    print(f"{platform.machine()}, {psutil.cpu_count()} cores, {native}, torch {torch.__version__}\n")
    print("| workload | TRL, s/step | headway (sample + learn) | ratio | TRL, GB | headway, GB ", end="")
    print("| TRL, tokens/step | headway, tokens/step |\n" + "|---" * 8 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        workloads.write(Path(folder))
        for name in args.workloads:
            compare(Path(folder), name, args.steps, ["float32", "bfloat16"] if args.both_dtypes else [native])


if __name__ == "__main__":
    main()
