"""`sums` with a reward that takes 0 to 20 s, with and without `max_lag`, and in TRL: `python -m bench.lag`."""

import statistics

from bench import measuring, workloads
from bench.learning import SEEDS, STEPS, score

TRL_STEPS = 10
EPISODES = STEPS * workloads.WORKLOADS["slow_sums"][0] * workloads.GROUP


def per_hour(seconds: float) -> float:
    return EPISODES / seconds * 3600


def main() -> None:
    columns = (
        "seed",
        "episodes an hour, `max_lag = 0`",
        "`max_lag = 2`",
        "ratio",
        "held out, 0",
        "held out, 2",
        "mean lag",
    )
    rows = []

    def show(label, barrier, lagged, ratio, *rest):
        measuring.row(label, f"{barrier:,.0f}", f"{lagged:,.0f}", f"**{ratio:.2f}×**", *(f"{x:.2f}" for x in rest))

    with measuring.table(f"{STEPS} steps of `sums` with a slow reward", *columns) as folder:
        for seed in SEEDS:
            runs = [measuring.train(folder, "slow_sums", STEPS, seed=seed, max_lag=lag).run for lag in (0, 2)]
            barrier, lagged = (per_hour(sum(line["seconds"] for line in run.metrics())) for run in runs)
            lag = statistics.mean(line["lag"] for line in runs[1].metrics())
            rows.append((barrier, lagged, lagged / barrier, *(score(run.final, folder) for run in runs), lag))
            show(seed, *rows[-1])
        show("median", *map(statistics.median, zip(*rows, strict=True)))
        trl = measuring.train_with_trl(folder, "slow_sums", TRL_STEPS, seed=SEEDS[0])
        print(f"\nTRL, over {TRL_STEPS} steps: {per_hour(STEPS * trl.result['mean_seconds']):,.0f} episodes an hour")


if __name__ == "__main__":
    main()
