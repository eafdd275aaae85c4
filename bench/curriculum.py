"""What it costs to reach plain GRPO's final held-out score: `python -m bench.curriculum [mixed] [sums]`.

Tokens and seconds are those of the training steps. Evaluation is left out of both. To save time, only the first seed
has plain GRPO's whole curve, and dynamic sampling.
"""

import math
import statistics
import sys
import tempfile
from pathlib import Path

import headway
from bench import measuring, mixed, workloads
from bench.learning import SEEDS, STEPS, score

MIXED_STEPS, EVERY = 40, 4
RIVALS = {
    "adaptive": {"curriculum": "adaptive"},
    "dynamic sampling": {"algorithm": {"resample": 3}},  # that part of `dapo` alone, so that nothing else differs
}


def cost(lines: list[dict]) -> tuple[float, float]:
    return sum(line.get("completion_tokens", 0) for line in lines), sum(line.get("seconds", 0) for line in lines)


def reached(line: dict, target: float) -> bool:
    return line.get("eval_reward", -math.inf) >= target


def cost_to_reach(lines: list[dict], target: float) -> tuple[float, float, float]:
    """Return the step, tokens and seconds of the first evaluation at the target, or infinities."""
    for number, line in enumerate(lines):
        if reached(line, target):
            return line["step"], *cost(lines[: number + 1])
    return math.inf, math.inf, math.inf


def show(rows: dict[str, list[tuple[float, ...]]], formats: tuple[str, ...]) -> None:
    for method, own in rows.items():
        cells = []
        for values, spec in zip(zip(*own, strict=True), formats, strict=True):
            cells.append(f"**{statistics.median(values):{spec}}** ({' / '.join(format(x, spec) for x in values)})")
        measuring.row(method, *cells)


def train_on_mixed(
    folder: Path, seed: int, target: float = math.inf, every: int = EVERY, **settings: object
) -> list[dict]:
    """Train for MIXED_STEPS, or until the held-out score is at the target."""
    run = headway.train(
        model=workloads.MODEL,
        data=folder / "mixed.jsonl",
        rewards=[f"{mixed.__file__}:right"],
        out=tempfile.mkdtemp(dir=folder),
        steps=MIXED_STEPS,
        prompts_per_step=4,
        group_size=workloads.GROUP,
        seed=seed,
        sampling={"max_new_tokens": mixed.MAX_NEW_TOKENS},
        optimizer={"lr": mixed.LR},
        eval={"data": folder / "mixed_eval.jsonl", "every": every},
        callbacks=[lambda line: "stop" if reached(line, target) else None],
        quiet=True,
        **settings,
    )
    scores = [round(line["eval_reward"], 3) for line in run.metrics() if "eval_reward" in line]
    print(f"seed {seed}, {settings or 'plain'}: {scores}; tokens and seconds {cost(run.metrics())}", file=sys.stderr)
    return run.metrics()


def on_mixed() -> None:
    columns = "method", "held out", "steps", "sampled tokens", "seconds"
    with measuring.table("The mixed task: the median, and each seed", *columns) as folder:
        mixed.write(folder)
        rows = {name: [] for name in ("plain GRPO, whole run", "plain GRPO", *RIVALS)}
        for seed in SEEDS:
            first = seed == SEEDS[0]
            plain = train_on_mixed(folder, seed, every=EVERY if first else MIXED_STEPS)
            target = plain[-1]["eval_reward"]
            rows["plain GRPO, whole run"].append((target, MIXED_STEPS, *cost(plain)))
            if first:
                rows["plain GRPO"].append((target, *cost_to_reach(plain, target)))
            for method, settings in RIVALS.items():
                if not (first or method == "adaptive"):
                    continue
                lines = train_on_mixed(folder, seed, target, **settings)
                rows[method].append((lines[-1]["eval_reward"], *cost_to_reach(lines, target)))
        show(rows, (".3f", ".0f", ",.0f", ".0f"))


def on_sums() -> None:
    with measuring.table(f"{STEPS} steps of `sums`", "method", "held out", "sampled tokens") as folder:
        rows = {"uniform": [], "adaptive": []}
        for seed in SEEDS:
            for curriculum, own in rows.items():
                run = measuring.train(folder, "sums", STEPS, seed=seed, curriculum=curriculum).run
                own.append((score(run.final, folder), cost(run.metrics())[0]))
        show(rows, (".2f", ",.0f"))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("mixed", "sums"):
        {"mixed": on_mixed, "sums": on_sums}[name]()
