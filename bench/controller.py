"""The real controller with 256 stand-in learners, each a process: `python -m bench.controller [RANKS]`.

A step has 32 episodes of 4,000 tokens for each rank. The controller runs in this process, so that it can be measured.
In the first steps the stand-ins answer at once, so nothing can hide behind their work: all of a step is waiting.
In the later ones they take a fixed time to sample and to update, and the wait is what a step takes beyond that.
"""

import resource
import sys
import tempfile
import time
from dataclasses import replace

import psutil

from bench import stand_in
from bench.workloads import MODEL
from headway.config import settings
from headway.config.command import Command
from headway.controller.commands import train
from headway.controller.commands.context import Context
from headway.controller.streams.opening import Streams
from headway.controller.user_code import UserCode
from headway.events import Job, Notice, StepDone
from headway.learner.client.client import LearnerClient
from headway.runtime import waiting
from headway.runtime.launch.launcher import LocalSite
from headway.runtime.process.child import Child
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.caller_link import CallerLink
from headway.utils import progress

RANKS = int(sys.argv[1]) if sys.argv[1:] else 256
PARTS = ("seconds", "sample_seconds", "score_seconds", "learn_seconds")


class StandIns(LocalSite):
    async def sites(self):
        return [self] * RANKS

    def start(self, launch):
        return Child(
            replace(
                launch, module="bench.stand_in", environment={"PYTHONPATH": sys.path[0], "OPENBLAS_NUM_THREADS": "1"}
            )
        )

    async def close(self):
        pass


def varied(completion_ids):
    return [ids[0] % 7 for ids in completion_ids]


async def main(folder: str) -> None:
    given = {
        "model": MODEL,
        "data": [f"Question {n}" for n in range(9999)],
        "rewards": [varied],
        "out": folder,
        "steps": stand_in.INSTANT_STEPS + 3,
    }
    given |= {"prompts_per_step": 4 * RANKS, "sampling": {"max_new_tokens": 4000}, "device": "cpu"}
    config, used = settings.load(None, given | {"cluster": {"learners": RANKS, "shard": True}}), [0.0]

    def hear(message: object) -> None:
        if isinstance(message, StepDone):
            used.append(time.process_time())
            line, peak = message.metrics, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            seconds = ", ".join(f"{name} {line[name]:.1f}" for name in PARTS)
            instant = line["step"] <= stand_in.INSTANT_STEPS
            work = 0 if instant else stand_in.SAMPLING_SECONDS + stand_in.UPDATE_SECONDS
            print(
                f"Learners worked {work} s and waited {line['seconds'] - work:.1f} s. "
                f"{line['episodes']} episodes: {seconds}; CPU {used[-1] - used[-2]:.1f} s; "
                f"memory {psutil.Process().memory_info().rss / 1e9:.2f} GB, peak {peak:.2f} GB",
                flush=True,
            )
        elif isinstance(message, Notice):
            print(message.text)

    reporter, job = Reporter(config.out, hear), Job(command=b"", folder=config.out, patience=config.patience)
    learner = LearnerClient(job, config, StandIns(), reporter)
    learner.start()
    user_code = UserCode(config, reporter, LocalSite, "cpu", restarted=False)
    command = Command(name="train", config=config, search_path=sys.path)
    try:
        caller = CallerLink(reporter.send)
        streams = Streams(command, caller, reporter)
        await train.train(Context(command, job, learner, user_code, reporter, caller, streams, shards=1))
    finally:
        await user_code.close()
        await learner.close()


if __name__ == "__main__":
    sys.modules["torch"] = None  # as in the controller's own process
    progress.report_to(lambda *_: waiting.note_progress())
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as scratch:
        waiting.run(main(scratch))
