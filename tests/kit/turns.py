"""Episodes with turns, played against a learner in this process."""

import numpy as np

from headway.protocol import GenerationRequest, SampleTurns


def advance(local, turns, anew=False):
    options = {"sampling": local.config.sampling, "eos_ids": frozenset(range(0, 262, 9)), "limits": local.limits}
    return local.answer(SampleTurns(turns=turns, ended=[], anew=anew, longest=1, greedy=False, **options))


def play(local, episodes=5, turns=3):
    """Each episode's next turn is sent as soon as its last is back. Return every turn's context and reply."""
    random, played = np.random.default_rng(0), {}
    results = {
        (n, t): random.integers(3, 250, 1 + 7 * n + 30 * t).tolist() for n in range(episodes) for t in range(turns)
    }
    prompts, earlier = [np.arange(5, 10 + 20 * (n % 2), dtype=np.int32) for n in range(episodes)], [[]] * episodes

    def turn(n, t):
        played[n, t] = [*prompts[n], *earlier[n]]
        fields = {"seed": 10 * n + t, "max_new_tokens": 12, "stop": []}
        return {
            10 * n + t: GenerationRequest(
                episode=n, prompt_ids=prompts[n], earlier=list(map(int, earlier[n])), **fields
            )
        }

    new, replies = {number: made for n in range(episodes) for number, made in turn(n, 0).items()}, {}
    while len(replies) < episodes * turns:
        finished, new = advance(local, new), {}
        for number, said in finished.items():
            n, t = divmod(number, 10)
            replies[n, t], earlier[n] = said, [*earlier[n], *said.ids, *results[n, t]]
            new |= turn(n, t + 1) if t + 1 < turns else {}
    return [(played[key], replies[key]) for key in sorted(played)]
