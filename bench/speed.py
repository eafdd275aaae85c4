"""A step of headway beside a step of TRL, and beside the machine's limit: `python -m bench.speed [short long]`."""

import argparse
import os
import statistics
import timeit
from pathlib import Path

import psutil
import torch
import transformers

import headway
from bench import measuring, samplers, workloads
from bench.alternating import Contestant, race, ratios, spread


def matrix_rate() -> float:
    """Return the best FLOP/s of a large product."""

    def rate(size: int) -> float:
        a, b = torch.randn(2, size, size).to(getattr(torch, measuring.DTYPE))
        return 2 * size**3 / min(timeit.repeat(lambda: a @ b.T, number=1, repeat=4))

    return max(map(rate, (1024, 1536, 2048)))


def parameters(model: str) -> int:
    with torch.device("meta"):
        shape = transformers.AutoConfig.from_pretrained(model)
        return transformers.AutoModelForCausalLM.from_config(shape).num_parameters()


def tokens_computed(run: headway.Run, step: int) -> int:
    """Return the distinct tokens of a step: each prompt once, and what replies begin with alike, once."""
    beginnings = set()
    for episode in run.episodes(step):
        ids = episode.token_ids
        beginnings |= {(episode.group, hash(tuple(ids[:end]))) for end in range(1, len(ids) + 1)}
    return len(beginnings)


def rivals(folder: Path, name: str, args: argparse.Namespace) -> dict[str, Contestant]:
    """Return each way of running TRL, by the name of its sampler."""
    command = measuring.trl_command(folder, name, args.steps, model=args.model)
    found = {"`generate`": Contestant(command)}
    if args.both_dtypes:
        other = "float32" if measuring.DTYPE == "bfloat16" else "bfloat16"
        found[f"`generate`, {other}"] = Contestant([*command, f"--dtype={other}"])
    if args.vllm:
        found["vLLM"] = Contestant([*samplers.OFFLINE, args.vllm, *command[1:], "--vllm"], samplers.ENVIRONMENT)
    return found


def compare(folder: Path, name: str, args: argparse.Namespace) -> None:
    """Print one workload's rows: headway's, and then each of TRL's."""
    ours = Contestant(workloads.command(folder, name, args.steps, model=args.model))
    theirs = rivals(folder, name, args)
    rates = []
    race([ours, *theirs.values()], args.steps, lambda: rates.append(matrix_rate()))

    run = headway.open_run(folder / name)
    lines = run.metrics()[1:]
    seconds, learning = statistics.median(ours.seconds), statistics.median(line["learn_seconds"] for line in lines)
    distinct = statistics.median(tokens_computed(run, line["step"]) for line in lines)
    limit = 6 * parameters(args.model) * distinct / max(rates)
    measuring.row(
        f"`{name}`",
        "headway",
        spread(ours.seconds),
        "",
        f"{ours.memory:.1f}",
        f"{statistics.median(line['completion_tokens'] for line in lines):.0f}",
        f"{seconds - learning:.1f} + {learning:.1f}",
        f"{limit / seconds:.0%} of {max(rates) / 1e9:.0f} GFLOP/s",
    )
    for sampler, trl in theirs.items():
        ratio, tokens = spread(ratios(trl, ours), 2, "×"), measuring.result_in(trl.output)["tokens"]
        measuring.row("", f"TRL, {sampler}", spread(trl.seconds), ratio, f"{trl.memory:.1f}", f"{tokens:.0f}", "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["short", "long"])
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    parser.add_argument("--both-dtypes", action="store_true", help="time TRL in the other precision too")
    parser.add_argument(
        "--vllm", metavar="PYTHON", default=os.environ.get("VLLM_PYTHON"), help="has TRL, peft and vLLM; it needs root"
    )
    args = parser.parse_args()
    if not args.vllm:
        print("\nTRL with vLLM is left out, since VLLM_PYTHON does not name a Python that has it.")
    title = f"{args.model} in {measuring.DTYPE} on {psutil.cpu_count()} cores: the median, and the range"
    columns = "workload", "trainer", "seconds a step", "÷ headway's", "GB", "tokens"
    with measuring.table(title, *columns, "sample + learn", "share of the limit") as folder:
        for name in args.workloads:
            compare(folder, name, args)


if __name__ == "__main__":
    main()
