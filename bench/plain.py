"""Workloads that TRL cannot run as we do, on the fast path and on the plain one: `python -m bench.plain`."""

import httpx

from bench import measuring

STEPS, TURNS = 3, 3
PPO = {"algorithm.name": "ppo", "algorithm.epochs": 2, "kl.coef": 0.05, "sampling.max_new_tokens": 32}
WORKLOADS = {
    "`ppo`": PPO,
    "`ppo`, top 4 layers": PPO | {"train_layers": 4},
    "`turns`": {"agent": f"{__file__}:converse", "sampling.max_new_tokens": 16, "prompts_per_step": 2},
}


def converse(task, base_url, api_key):
    messages = list(task["prompt"])
    with httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}, timeout=600) as client:
        for _ in range(TURNS):
            reply = client.post("/chat/completions", json={"messages": messages}).json()["choices"][0]["message"]
            messages += [reply, {"role": "user", "content": "Tell me one more thing."}]


def main() -> None:
    columns = ["workload", "plain, s (sample + score + learn)", "fast, s", "ratio", "GB, plain", "GB, fast"]
    with measuring.table("The fast path beside the plain one", *columns) as folder:
        for name, changes in WORKLOADS.items():
            plain, fast = (measuring.train(folder, "short", STEPS, fast_path=x, **changes) for x in (False, True))
            ratio = plain.median("seconds") / fast.median("seconds")
            measuring.row(
                name, plain.split, fast.split, f"**{ratio:.1f}×**", f"{plain.memory:.1f}", f"{fast.memory:.1f}"
            )


if __name__ == "__main__":
    main()
