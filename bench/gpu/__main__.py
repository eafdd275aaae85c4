"""Sampling and learning on one GPU, beside its limits and its peers: `python -m bench.gpu [--tiny]`."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from bench.gpu.contenders import Job
from bench.gpu.shapes import SHAPES

SECONDS = 450  # for everything. The peers come last, and are cut short if they need more
FULL = {"prompts": 16, "group": 8, "prompt_tokens": 256, "new_tokens": 256}
TINY = {"prompts": 2, "group": 4, "prompt_tokens": 32, "new_tokens": 20}
# Bytes a second and dense bfloat16 FLOP/s, from NVIDIA's data sheets. For other GPUs, measured rates stand in.
DATA_SHEETS = {
    "NVIDIA H100 80GB HBM3": (3.35e12, 989e12),
    "NVIDIA H200": (4.8e12, 989e12),
    "NVIDIA A100-SXM4-80GB": (2.039e12, 312e12),
}
CONTENDERS = ["headway", "generate", "plain_path", "vllm", "trl"]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "NO",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
}


def run(name: str, job: Job, deadline: float) -> dict:
    """Return what a contender measured, or under "failed" why it did not."""
    python, environment = sys.executable, os.environ | ENVIRONMENT
    if name == "vllm" and "VLLM_PYTHON" in os.environ:
        python, environment = os.environ["VLLM_PYTHON"], environment | {"SIMCUDA": "0"}
    elif name in ("vllm", "trl") and not importlib.util.find_spec(name):
        return {"failed": "not installed"}
    command = [python, "-m", "bench.gpu.contenders", name, json.dumps(asdict(job))]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return {"failed": "out of time"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(60)
        log.seek(0)
        lines = log.read().splitlines()
    if code:
        return {"failed": f"exit {code}", "output": lines[-40:]}
    return json.loads([line for line in lines if line.startswith("{")][-1])


def least_work(job: Job) -> tuple[float, float]:
    """Return the bytes that decoding must read, and the FLOPs of a LoRA update that computes each prompt once."""
    shape = SHAPES[job.shape]
    width, layers, heads = shape["hidden_size"], shape["num_hidden_layers"], shape["num_attention_heads"]
    head_width = shape.get("head_dim", width // heads)
    queries, keys = heads * head_width, shape["num_key_value_heads"] * head_width
    weights, head = (
        layers * width * (2 * queries + 2 * keys + 3 * shape["intermediate_size"]),
        width * shape["vocab_size"],
    )
    prompt_tokens, cached = job.prompts * job.prompt_tokens, job.sampled_tokens / 2  # replies are half done on average
    read = (job.new_tokens - 1) * 2 * (weights + head + 2 * layers * keys * (prompt_tokens + cached))
    # A frozen weight costs 2 FLOPs a token forward and 2 backward. A query and a key cost 4 and 8 for each feature.
    pairs = prompt_tokens * job.prompt_tokens / 2 + job.sampled_tokens * (job.prompt_tokens + job.new_tokens / 2)
    flops = 4 * (weights * (prompt_tokens + job.sampled_tokens) + head * job.sampled_tokens)
    return read, flops + 12 * layers * queries * pairs


def add_shares(job: Job, results: dict, bandwidth: float, peak_flops: float) -> None:
    ours, (read, flops) = results["headway"], least_work(job)
    if "failed" not in ours:
        ours["share_of_bandwidth"] = read / bandwidth / ours["decode_seconds"]
        ours["share_of_peak_flops"] = flops / peak_flops / ours["learn_seconds"]


def show(report: dict) -> None:
    columns = {
        "sampling, tokens/s": ("sampled_per_second", "{:.0f}"),
        "learning, tokens/s": ("learned_per_second", "{:.0f}"),
        "whole step, tokens/s": ("step_per_second", "{:.0f}"),
        "decoding ÷ roofline": ("share_of_bandwidth", "{:.0%}"),
        "learning ÷ peak": ("share_of_peak_flops", "{:.0%}"),
        "peak bytes": ("peak_bytes", "{:,}"),
    }
    print(f"\n{report['machine']['gpu']}; limits from {report['limits_from']}; {report['workload']}\n")
    print(f"| model | contender | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for shape, results in report["results"].items():
        for name, found in results.items():
            cells = [form.format(found[key]) if key in found else "" for key, form in columns.values()]
            print(f"| {shape} | {name} | {' | '.join([found.get('failed', cells[0]), *cells[1:]])} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a size for the simulator, whose rates mean nothing")
    parser.add_argument("--out", type=Path, default=Path("gpu-bench.json"))
    args, deadline = parser.parse_args(), time.monotonic() + SECONDS
    workload, shapes = (TINY, ["tiny"]) if args.tiny else (FULL, ["Qwen2.5-1.5B", "Qwen3-8B"])
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Job(shape=shape, folder=f"{folder}/{shape}", **workload) for shape in shapes]
        if "failed" in (machine := run("machine", jobs[0], deadline)):
            sys.exit("\n".join(["This needs a GPU that torch can use.", *machine.get("output", [])[-3:]]))
        unwritten = {job.shape: run("write_model", job, deadline) for job in jobs}
        results: dict[str, dict] = {shape: {} for shape in shapes}
        for name in CONTENDERS:
            for job in jobs:
                print(f"{name} on {job.shape}", flush=True)
                results[job.shape][name] = unwritten[job.shape] or run(name, job, deadline)
    sheet = DATA_SHEETS.get(machine["gpu"])
    for job in jobs:
        add_shares(job, results[job.shape], *sheet or (machine["bytes_per_second"], machine["flops"]))
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    report = {
        "machine": machine,
        "versions": {
            name: installed.get(name) for name in ("headway", "torch", "triton", "transformers", "trl", "vllm")
        },
        "limits_from": "its data sheet" if sheet else "the measured rates",
        "workload": workload,
        "results": results,
    }
    args.out.write_text(json.dumps(report, indent=1) + "\n")
    show(report)
    print(f"\nAll of this is in {args.out}.")
    sys.exit(any("failed" in found["headway"] for found in results.values()))


if __name__ == "__main__":
    main()
