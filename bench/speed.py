"""A step of headway beside a step of TRL, and beside the machine's limit: `python -m bench.speed [short long]`."""

import argparse
import statistics
import timeit

import psutil
import torch
import transformers

from bench import measuring, workloads


def matrix_rate() -> float:
    """Return the best FLOP/s of a large product."""

    def rate(size: int) -> float:
        a, b = torch.randn(2, size, size).to(getattr(torch, measuring.DTYPE))
        return 2 * size**3 / min(timeit.repeat(lambda: a @ b.T, number=1, repeat=12))

    return max(map(rate, (1024, 1536, 2048)))


def parameters(model: str) -> int:
    with torch.device("meta"):
        shape = transformers.AutoConfig.from_pretrained(model)
        return transformers.AutoModelForCausalLM.from_config(shape).num_parameters()


def tokens_computed(trained: measuring.Trained, step: int) -> int:
    """Return the distinct tokens of a step: each prompt once, and what replies begin with alike, once."""
    beginnings = set()
    for episode in trained.run.episodes(step):
        ids = episode.token_ids
        beginnings |= {(episode.group, hash(tuple(ids[:end]))) for end in range(1, len(ids) + 1)}
    return len(beginnings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["short", "long"])
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--both-dtypes", action="store_true", help="time TRL in both precisions, and keep the faster")
    args = parser.parse_args()
    dtypes, rate = ["float32", "bfloat16"] if args.both_dtypes else [measuring.DTYPE], matrix_rate()
    title = f"{args.model}; {psutil.cpu_count()} cores, {rate / 1e9:.0f} GFLOP/s in {measuring.DTYPE}"
    columns = ["workload", "TRL, s", "headway, s (sample + score + learn)", "ratio", "share of the limit"]
    with measuring.table(title, *columns, "GB, TRL", "GB, headway", "tokens, TRL", "tokens, headway") as folder:
        for name in args.workloads:
            ours = measuring.train(folder, name, args.steps, model=args.model)
            theirs = [measuring.train_with_trl(folder, name, args.steps, model=args.model, dtype=x) for x in dtypes]
            trl, seconds = min(theirs, key=lambda measured: measured.result["seconds"]), ours.median("seconds")
            distinct = statistics.median(tokens_computed(ours, step) for step in range(2, args.steps + 1))
            limit = 6 * parameters(args.model) * distinct / rate
            measuring.row(
                f"`{name}`",
                f"{trl.result['seconds']:.1f}",
                ours.split,
                f"**{trl.result['seconds'] / seconds:.1f}×**",
                f"{limit / seconds:.0%}",
                f"{trl.memory:.1f}",
                f"{ours.memory:.1f}",
                f"{trl.result['tokens']:.0f}",
                f"{ours.median('completion_tokens'):.0f}",
            )


if __name__ == "__main__":
    main()
