"""What it gains not to wait at each turn: `python -m bench.turns`.

The same agent runs twice. It asks for four replies of 16 tokens, with a tool that takes a random 0 to 2 s between them.
In the second run it also waits for all the other episodes before and after each tool, as a batched loop does.
"""

import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import httpx

import headway

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPISODES, TURNS, TOKENS, STEPS = 16, 4, 16, 5


def meet(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    while len(os.listdir(folder)) < EPISODES:  # the episode's deadline ends this
        time.sleep(0.02)


def play(task, base_url, api_key):
    messages = [{"role": "user", "content": task["prompt"]}]
    with httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}, timeout=600) as client:
        for turn in range(TURNS):
            messages.append(
                client.post("/chat/completions", json={"messages": messages}).json()["choices"][0]["message"]
            )
            if turn == TURNS - 1:
                break
            chance = random.Random(f"{task['prompt']} {messages[1]['content']} {turn}")
            for moment, seconds in (("before", chance.uniform(0, 2)), ("after", 0)):
                if task["barrier"]:
                    meet(Path(task["barrier"]) / f"{task['step']}-{turn}-{moment}")
                time.sleep(seconds)
            messages.append({"role": "user", "content": f"The tool says {chance.randint(0, 999)}. Go on."})
    return random.random()


def main() -> None:
    print("| episodes | seconds to play a step | tokens a step |\n|---|---|---|")
    for name, barrier in (("move independently", False), ("wait at each turn", True)):
        with tempfile.TemporaryDirectory() as folder:
            rows = [
                {"prompt": f"Tell me story number {n}.", "step": n // 2, "barrier": barrier and folder}
                for n in range(2 * STEPS)
            ]
            settings = {"prompts_per_step": 2, "group_size": EPISODES // 2, "sampling": {"max_new_tokens": TOKENS}}
            run = headway.train(
                model=MODEL,
                data=rows,
                agent=f"{__file__}:play",
                shuffle=False,
                out=f"{folder}/run",
                quiet=True,
                **settings,
            )
            seconds, tokens = (
                statistics.median(line[key] for line in run.metrics()[1:])
                for key in ("sample_seconds", "completion_tokens")
            )
            print(f"| {name} | {seconds:.1f} | {tokens:.0f} |", flush=True)


if __name__ == "__main__":
    main()
