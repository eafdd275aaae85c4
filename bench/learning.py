"""Twenty steps of `sums`, from the start of the command to its exit: `python -m bench.learning`.

Neither trainer evaluates while it is timed. Both save an adapter, which the same code then scores on held-out prompts.
"""

import statistics
from pathlib import Path

import headway
from bench import measuring, rewards, workloads

STEPS, SEEDS = 20, (0, 1, 2)


def score(adapter: Path, folder: Path) -> float:
    reward, sampling = f"{rewards.__file__}:brief_and_right", {"max_new_tokens": workloads.WORKLOADS["sums"][1]}
    held_out = folder / "sums_eval.jsonl"
    return headway.evaluate(adapter, data=held_out, rewards=[reward], sampling=sampling, quiet=True)["reward"]


def show(label: object, theirs: float, ours: float, their_score: float, our_score: float) -> None:
    cells = f"{theirs:.0f}", f"{ours:.0f}", f"**{theirs / ours:.1f}×**", f"{their_score:.2f}", f"{our_score:.2f}"
    measuring.row(label, *cells)


def main() -> None:
    columns, rows = ["seed", "TRL, s", "headway, s", "ratio", "held out, TRL", "held out, headway"], []
    with measuring.table(f"{STEPS} steps of `sums`, start to exit", *columns) as folder:
        for seed in SEEDS:
            ours, saved = measuring.train(folder, "sums", STEPS, seed=seed), folder / f"trl-{seed}"
            trl = measuring.train_with_trl(folder, "sums", STEPS, seed=seed, save=saved)
            rows.append((trl.seconds, ours.seconds, score(saved, folder), score(ours.run.final, folder)))
            show(seed, *rows[-1])
    show("median", *map(statistics.median, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
