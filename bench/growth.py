"""Time and memory at ten times the prompt, the reply and the group: `python -m bench.growth`."""

import json
import random

from bench import measuring, workloads

STEPS = 3
# orders in the prompt, new tokens, replies
SIZES = {"base": (11, 24, 8), "10× prompt": (110, 24, 8), "10× reply": (11, 240, 8), "10× group": (11, 24, 80)}


def main() -> None:
    columns = ["size", "prompt tokens", "replies", "sampled tokens", "s (sample + score + learn)", "GB"]
    with measuring.table("Growth, with one prompt a step", *columns) as folder:
        for name, (orders, new_tokens, replies) in SIZES.items():
            # A list with no question and no chat template, which the model goes on with until it is cut off.
            texts = [workloads.long(random.Random(n), orders)["prompt"][0]["content"] for n in range(STEPS)]
            rows = [{"prompt": text.partition("\n\n")[0] + "\nOrder"} for text in texts]
            (folder / "sized.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            changes = {"data": folder / "sized.jsonl", "prompts_per_step": 1, "group_size": replies}
            changes["sampling.max_new_tokens"] = new_tokens
            ours = measuring.train(folder, "long", STEPS, **changes)
            prompt, tokens = ours.run.episodes(2)[0].trained.index(True), ours.median("completion_tokens")
            measuring.row(name, prompt, replies, f"{tokens:.0f}", ours.split, f"{ours.memory:.1f}")


if __name__ == "__main__":
    main()
