"""The built-in sampler beside vLLM on the CPU: `VLLM_PYTHON=... python -m bench.samplers`.

vLLM runs by itself, in its own process with no server and no adapter, on the prompts of headway's steps. It is put in a
network namespace with no route out, which needs root.
"""

import json
import os
import statistics
from pathlib import Path

from huggingface_hub import snapshot_download

from bench import measuring, workloads

STEPS = 4
OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(os.cpu_count()),
}


def main() -> None:
    if not (python := os.environ.get("VLLM_PYTHON")):
        print("\nvLLM is left out, since VLLM_PYTHON does not name a Python that has it.")
        return
    model = snapshot_download(workloads.MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with measuring.table("Sampling alone", "workload", "vLLM, tokens/s", "headway, tokens/s", "ratio") as folder:
        ours, job = {}, {}
        for name in ("short", "long"):
            run = measuring.train(folder, name, STEPS).run
            ours[name] = statistics.median(x["completion_tokens"] / x["sample_seconds"] for x in run.metrics()[1:])
            steps = [run.episodes(step)[:: workloads.GROUP] for step in range(1, STEPS + 1)]
            prompts = [[e.token_ids[: e.trained.index(True)] for e in episodes] for episodes in steps]
            job[name] = {"steps": prompts, "n": workloads.GROUP, "max_tokens": workloads.WORKLOADS[name][1]}
        (folder / "job.json").write_text(json.dumps(job))
        script = Path(__file__).with_name("vllm_baseline.py")
        command = [*OFFLINE, python, "-P", str(script), model, measuring.DTYPE, str(folder / "job.json")]
        for name, theirs in measuring.measure(command, 60, ENVIRONMENT).result.items():
            measuring.row(f"`{name}`", f"{theirs:.0f}", f"{ours[name]:.0f}", f"**{ours[name] / theirs:.1f}×**")


if __name__ == "__main__":
    main()
