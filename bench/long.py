"""Time and memory against prompt length, for a tiny model with 8 replies: `python -m bench.long`."""

import json
import sys
import tempfile
from pathlib import Path

import headway
from bench import rewards
from bench.measuring import measure
from tests.kit import models

print("| prompt tokens | seconds a step | GB, all processes |\n|---|---|---|")
with tempfile.TemporaryDirectory() as scratch:
    model = models.write(
        Path(scratch) / "model", max_position_embeddings=32_768, hidden_size=128, intermediate_size=512
    )
    for tokens in (1500, 15_000):
        data, out = Path(scratch) / "data.jsonl", Path(scratch) / str(tokens)
        data.write_text(json.dumps({"prompt": [{"role": "user", "content": "x" * (tokens - 19)}]}))  # a token a byte
        settings = {"model": model, "data": data, "rewards": f"{rewards.__file__}:varied", "out": out, "steps": 4}
        settings |= {"prompts_per_step": 1, "sampling.max_new_tokens": 128}
        memory = measure(
            [sys.executable, "-m", "headway", "train", *(f"--{k}={v}" for k, v in settings.items())], 0.2
        ).memory
        run = headway.open_run(out)
        print(
            f"| {run.episodes(1)[0].trained.index(True):,} | {run.metrics()[-1]['seconds']:.1f} | {memory:.2f} |",
            flush=True,
        )
