"""What it costs to reach plain GRPO's final held-out score: `python -m bench.curriculum [mixed] [sums]`.

Tokens and seconds are those of the training steps. Evaluation is left out of both.
"""

import math
import statistics
import sys
from pathlib import Path

from bench import measuring, mixed
from bench.learning import SEEDS, STEPS, score

MIXED_STEPS, EVERY = 40, 4
METHODS = {
    "plain GRPO": {},
    "adaptive": {"curriculum": "adaptive"},
    "dynamic sampling": {"algorithm.resample": 3},  # that part of `dapo` alone, so that nothing else differs
}


def cost(lines: list[dict]) -> tuple[float, float]:
    return sum(line.get("completion_tokens", 0) for line in lines), sum(line.get("seconds", 0) for line in lines)


def cost_to_reach(lines: list[dict], target: float) -> tuple[float, float, float]:
    """Return the step, tokens and seconds of the first evaluation at the target, or infinities."""
    for number, line in enumerate(lines):
        if line.get("eval_reward", -math.inf) >= target:
            return line["step"], *cost(lines[: number + 1])
    return math.inf, math.inf, math.inf


def show(method: str, rows: list[tuple[float, ...]], formats: tuple[str, ...]) -> None:
    cells = []
    for values, spec in zip(zip(*rows, strict=True), formats, strict=True):
        cells.append(f"**{statistics.median(values):{spec}}** ({' / '.join(format(x, spec) for x in values)})")
    measuring.row(method, *cells)


def on_mixed() -> None:
    columns = "method", "final held out", "all tokens", "all seconds", "step at target", "tokens", "seconds"
    with measuring.table("The mixed task: the median, and each seed", *columns) as folder:
        mixed.write(folder)
        evaluation = {"eval.data": folder / "mixed_eval.jsonl", "eval.every": EVERY}
        targets = {}
        for method, settings in METHODS.items():
            rows = []
            for seed in SEEDS:
                lines = train_on_mixed(folder, seed, evaluation | settings)
                final = lines[-1]["eval_reward"]
                rows.append((final, *cost(lines), *cost_to_reach(lines, targets.setdefault(seed, final))))
            show(method, rows, (".3f", ",.0f", ".0f", ".0f", ",.0f", ".0f"))


def train_on_mixed(folder: Path, seed: int, settings: dict) -> list[dict]:
    task = {"data": folder / "mixed.jsonl", "rewards": f"{mixed.__file__}:right", "optimizer.lr": mixed.LR}
    task["sampling.max_new_tokens"] = mixed.MAX_NEW_TOKENS
    return measuring.train(folder, "sums", MIXED_STEPS, seed=seed, **task | settings).run.metrics()


def on_sums() -> None:
    with measuring.table(f"{STEPS} steps of `sums`", "method", "held out", "tokens", "seconds") as folder:
        for method in ("plain GRPO", "adaptive"):
            runs = [measuring.train(folder, "sums", STEPS, seed=seed, **METHODS[method]).run for seed in SEEDS]
            show(method, [(score(run.final, folder), *cost(run.metrics())) for run in runs], (".2f", ",.0f", ".0f"))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("mixed", "sums"):
        {"mixed": on_mixed, "sums": on_sums}[name]()
