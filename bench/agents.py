"""The memory of 256 episodes of an async agent under way at once: `python -m bench.agents`.

The agent's file imports torch, and each episode makes its own OpenAI client. None ends before all have had a turn.
"""

import tempfile
import time
from pathlib import Path

import psutil

import headway
from bench.workloads import MODEL

EPISODES, PER_PROCESS = 256, 64
AGENT = """
import asyncio, os, pathlib, openai, torch
arrived = pathlib.Path(__file__).with_name("arrived")

async def run(task, base_url, api_key):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        first = await client.responses.create(model="policy", input=task["prompt"])
        with arrived.open("a") as file:
            file.write(".")
        while not arrived.with_name("measured").exists():
            await asyncio.sleep(0.5)
        return len(first.output_text)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "agent.py").write_text(AGENT)
        (folder / "arrived").touch()
        with headway.start(
            model=MODEL,
            data=["Hello"] * 32,
            agent=f"{folder}/agent.py:run",
            out=folder / "run",
            steps=1,
            prompts_per_step=EPISODES // 8,
            sampling={"max_new_tokens": 2},
            episodes={"concurrency": EPISODES, "per_process": PER_PROCESS},
            quiet=True,
        ):
            deadline = time.monotonic() + 600
            while (folder / "arrived").stat().st_size < EPISODES:
                assert time.monotonic() < deadline, "the episodes never were all under way"
                time.sleep(1)
            processes = headway.open_run(folder / "run").status()["processes"]
            sizes = [
                psutil.Process(each["pid"]).memory_full_info().pss for each in processes if each["role"] == "user-code"
            ]
            (folder / "measured").touch()
        (line,) = headway.open_run(folder / "run").metrics()
        print(
            f"{line['episodes']} episodes, {line['failed_episodes']} failed: "
            f"{sum(sizes) / 1e9:.2f} GB in {len(sizes)} processes"
        )


if __name__ == "__main__":
    main()
