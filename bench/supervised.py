"""A supervised step of headway beside one of TRL's SFTTrainer: `python -m bench.supervised [sums long]`.

Both train a LoRA of rank 16 on the same 8 rows a step, in the data's order, one after the other. TRL runs with
micro-batches of 2 and of 8, and the faster counts.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import headway
from bench import measuring, workloads

ROWS_A_STEP = 8


def write_rows(folder: Path, name: str) -> Path:
    rows = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
    with (path := folder / f"{name}-supervised.jsonl").open("w") as file:
        for row in rows:
            completion = [{"role": "assistant", "content": f"I have read it with care. The answer is {row['answer']}."}]
            print(json.dumps({"prompt": row["prompt"], "completion": completion}), file=file)
    return path


def with_headway(data: Path, steps: int) -> tuple[float, float, float]:
    """Return the median seconds of a step, the first step's loss, and the peak memory."""
    out = tempfile.mkdtemp(dir=data.parent)
    flags = {"model": workloads.MODEL, "data": data, "out": out, "steps": steps, "prompts_per_step": ROWS_A_STEP}
    flags |= {"algorithm": "sft", "shuffle": "false"}
    words = itertools.chain(*((f"--{name}", str(value)) for name, value in flags.items()))
    measured = measuring.measure([sys.executable, "-m", "headway", "train", *words])
    lines = headway.open_run(out).metrics()
    return statistics.median(line["seconds"] for line in lines[1:]), lines[0]["loss"], measured.memory


def with_trl(data: Path, steps: int, micro: int) -> tuple[float, float, float]:
    measured = measuring.measure([sys.executable, "-m", "bench.trl_supervised", str(data), str(steps), str(micro)])
    return measured.result["seconds"], measured.result["loss"], measured.memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["sums", "long"])
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    args = parser.parse_args()
    columns = ["workload", "TRL, s", "headway, s", "ratio", "first loss, TRL", "headway", "GB, TRL", "GB, headway"]
    with measuring.table(f"{workloads.MODEL}, in {measuring.DTYPE}", *columns) as folder:
        for name in args.workloads:
            data = write_rows(folder, name)
            ours = with_headway(data, args.steps)
            theirs = min(with_trl(data, args.steps, micro) for micro in (2, ROWS_A_STEP))
            seconds = (f"{theirs[0]:.2f}", f"{ours[0]:.2f}", f"**{theirs[0] / ours[0]:.1f}×**")
            measuring.row(
                f"`{name}`", *seconds, f"{theirs[1]:.3f}", f"{ours[1]:.3f}", f"{theirs[2]:.1f}", f"{ours[2]:.1f}"
            )


if __name__ == "__main__":
    main()
