"""A learner with no model, which answers at once with replies of full length."""

import numpy as np

from headway import protocol
from headway.runtime.process import worker
from headway.types import Completion

LIMITS = protocol.Limits(
    micro_batch_tokens=16_384, sampling_rows=512, cache_tokens=1, activation_checkpointing=False, merge=True
)


def reply(seed: int, tokens: int) -> Completion:
    random = np.random.default_rng(seed)
    ids, logprobs = random.integers(3, 49_000, tokens, dtype=np.int32), -random.random(tokens, dtype=np.float32)
    return Completion(ids=ids, sampled=np.ones(tokens, np.bool_), logprobs=logprobs, finish="eos")


def answer(request: protocol.Request) -> object:
    match request:
        case protocol.Listen():
            return 0
        case protocol.Load():
            return protocol.PendingFeatures([], {}, "none")
        case protocol.Prepare():
            return protocol.Loaded(description="stand-ins", notices=[], shared=True, limits=LIMITS, longest_sequence=0)
        case protocol.SampleTurns():
            return {number: reply(turn.seed, turn.max_new_tokens) for number, turn in request.turns.items()}
        case protocol.Update():
            tokens = sum(len(item.ids) for batch in request.batches for item in batch)
            return protocol.UpdateResult(loss=0.0, grad_norm=1.0, applied=True, tokens=tokens)
        case protocol.Save():
            return {}
        case protocol.Export():
            request.folder.mkdir(exist_ok=True)
    return None


def main(connection) -> None:
    worker.serve(connection, answer, collectives=lambda: 0)
