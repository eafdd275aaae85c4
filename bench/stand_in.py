"""A learner with no model, whose replies have full length. It answers at once at first, and later takes its time."""

import itertools
import random
import time

import numpy as np

from headway import protocol
from headway.runtime.process import worker
from headway.types import Completion
from headway.utils.progress import tick

INSTANT_STEPS = 4
SAMPLING_SECONDS, UPDATE_SECONDS = 25, 10  # after those
LIMITS = protocol.Limits(
    micro_batch_tokens=16_384, sampling_rows=512, cache_tokens=1, activation_checkpointing=False, merge=True
)


def reply(seed: int, tokens: int) -> Completion:
    random = np.random.default_rng(seed)
    ids, logprobs = random.integers(3, 49_000, tokens, dtype=np.int32), -random.random(tokens, dtype=np.float32)
    return Completion(ids=ids, sampled=np.ones(tokens, np.bool_), logprobs=logprobs, finish="eos")


def work_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:
        time.sleep(min(left, 5))
        tick()


class StandIn:
    def __init__(self) -> None:
        self.updates = 0
        self.groups: list[tuple[float, dict]] = []  # under way, each with the time at which it ends

    def sample(self, turns: dict) -> dict[int, Completion]:
        """When it takes its time, one group needs all of that, and the others end at random moments before it."""
        if self.updates >= INSTANT_STEPS:
            by_prompt = itertools.groupby(turns.items(), key=lambda item: item[1].prompt_ids.tobytes())
            for number, (_, group) in enumerate(by_prompt):
                share = 1.0 if number == 0 else random.random()
                self.groups.append((time.monotonic() + share * SAMPLING_SECONDS, dict(group)))
            self.groups.sort(key=lambda group: group[0])
            ends_at, turns = self.groups.pop(0)
        else:
            ends_at = 0.0
        replies = {number: reply(turn.seed, turn.max_new_tokens) for number, turn in turns.items()}
        work_until(ends_at)
        return replies

    def update(self, request: protocol.Update) -> protocol.UpdateResult:
        if self.updates >= INSTANT_STEPS:
            work_until(time.monotonic() + UPDATE_SECONDS)
        self.updates += 1
        tokens = sum(len(item.ids) for batch in request.batches for item in batch)
        return protocol.UpdateResult(loss=0.0, grad_norm=1.0, applied=True, tokens=tokens)

    def answer(self, request: protocol.Request) -> object:
        match request:
            case protocol.Listen():
                return 0
            case protocol.Load():
                return protocol.PendingFeatures([], {}, "none")
            case protocol.Prepare():
                return protocol.Loaded(
                    description="stand-ins", notices=[], shared=True, limits=LIMITS, longest_sequence=0
                )
            case protocol.SampleTurns():
                return self.sample(request.turns)
            case protocol.Update():
                return self.update(request)
            case protocol.Save():
                return {}
            case protocol.Export():
                request.folder.mkdir(exist_ok=True)
        return None


def main(connection) -> None:
    worker.serve(connection, StandIn().answer, collectives=lambda: 0)
