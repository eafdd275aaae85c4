"""`make demo`: train, then show held-out replies from before and after."""

from pathlib import Path

import headway

run = headway.train(Path(__file__).with_name("run.toml"))
first, *_, last = run.metrics()
print(f"\nHeld-out score: {first['eval_reward']:.2f} before, {last['eval_reward']:.2f} after {run.step} steps.\n")
for before, after in zip(run.episodes(0, held_out=True)[:5], run.episodes(run.step, held_out=True), strict=False):
    print(f"{before.prompt[-1]['content']}\n  before: {before.text!r}\n  after:  {after.text!r}")
