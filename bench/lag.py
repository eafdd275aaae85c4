"""`sums` with a reward that takes 0 to 20 s, with and without `max_lag`, and in TRL: `python -m bench.lag`.

Only the first seed is timed. Without lag the delays change nothing that is learned, so the others run without them.
"""

import statistics

from bench import measuring, workloads
from bench.learning import SEEDS, STEPS, score

TRL_STEPS = 6
EPISODES = workloads.WORKLOADS["slow_sums"][0] * workloads.GROUP  # of a step


def per_hour(seconds_a_step: float) -> str:
    return f"{EPISODES / seconds_a_step * 3600:,.0f}"


def main() -> None:
    columns = "trainer", "episodes an hour", "mean lag", "held out, by seed"
    with measuring.table(f"{STEPS} steps of `sums` with a slow reward", *columns) as folder:
        for lag in (0, 2):
            names = ["slow_sums" if lag or seed == SEEDS[0] else "sums" for seed in SEEDS]
            runs = [
                measuring.train(folder, name, STEPS, seed=seed, max_lag=lag).run
                for name, seed in zip(names, SEEDS, strict=True)
            ]
            seconds, age = (statistics.mean(line[name] for line in runs[0].metrics()) for name in ("seconds", "lag"))
            scores = " / ".join(f"{score(run.final, folder):.2f}" for run in runs)
            measuring.row(f"`max_lag = {lag}`", per_hour(seconds), f"{age:.2f}", scores)
        trl = measuring.train_with_trl(folder, "slow_sums", TRL_STEPS, seed=SEEDS[0])
        measuring.row(f"TRL, {TRL_STEPS} steps", per_hour(trl.result["mean_seconds"]), "0", "")


if __name__ == "__main__":
    main()
