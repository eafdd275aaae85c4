"""`rescore --debug`: call the rewards in the user's own process, one call at a time and with no deadline.

It runs on the main thread with no event loop, so a debugger, Ctrl-C and a reward's own `asyncio.run` all work.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from headway.api.running import refuse_missing_files
from headway.config.command import Command
from headway.controller.rescoring.rescorer import Batch, Rescorer, tokenizer_for_rewards
from headway.errors import GaveUpError
from headway.model_ref import locate
from headway.rewards.pools import spec_of
from headway.rewards.requests import RewardRequests
from headway.rewards.results import RewardResults, WeightedResults
from headway.runtime.process import tree
from headway.store.settings import secrets_in
from headway.types import Failure
from headway.utils.text import keep_secret, safe, scrub
from headway.workers.calls import Functions, Scores
from headway.workers.failures import failure_of, wants_a_terminal


def rescore_here(command: Command, warnings: Sequence[str]) -> dict[str, Any]:
    """Return what the controller would. Raises GaveUpError at the first failure, after printing its traceback."""
    config = command.config
    refuse_missing_files(config.functions)
    keep_secret(*secrets_in(config.model_dump()))
    warn = functools.cache(_warn)
    for warning in warnings:
        warn(warning)
    with _as_a_worker(command.search_path):
        functions = _load(command)
        rewards = [RewardRequests(reward, functions[reward.title].signature) for reward in config.rewards]
        rescorer = Rescorer(command, rewards, warn)
        for batch in rescorer.batches():
            rescorer.add(batch, [_score(each, functions, batch) for each in rescorer.rewards])
    return rescorer.result()


@contextlib.contextmanager
def _as_a_worker(search_path: list[str]) -> Iterator[None]:
    """Find modules as a worker does, and let no reward's file start a run by being imported."""
    path = list(sys.path)
    sys.path[:0] = search_path
    is_marked = tree.LINEAGE in os.environ
    os.environ.setdefault(tree.LINEAGE, tree.new_mark())
    try:
        yield
    finally:
        sys.path[:] = path
        if not is_marked:
            del os.environ[tree.LINEAGE]


def _load(command: Command) -> Functions:
    config = command.config
    tokenizer = tokenizer_for_rewards(command)
    names = {name for reward in config.rewards for name in (reward.model, reward.tokenizer) if name}
    models = {name: locate(name, "a reward model", command.pinned) for name in names}
    specs = {
        reward.title: spec_of(reward, config, models=models, tokenizer=tokenizer, device=config.device)
        for reward in config.rewards
    }
    return {name: spec.load(name) for name, spec in specs.items()}


def _score(requests: RewardRequests, functions: Functions, batch: Batch) -> WeightedResults:
    """Make each of one reward's calls on the batch."""
    reward, rollouts = requests.reward, batch.to_score
    results = RewardResults()
    for members in requests.batches(rollouts):
        call = requests.call([rollouts[member] for member in members], batch.state)
        when = f"of the held-out data after step {batch.step}" if batch.state.evaluating else f"at step {batch.step}"
        where = f"on row {rollouts[members[0]].task.row} {when}"
        try:
            answer = call.run(functions)
        except KeyboardInterrupt:
            _print(traceback.format_exc())  # where a reward that hangs stands
            raise KeyboardInterrupt(f"Stopped in the reward {reward.title}, {where}.") from None
        except BaseException as error:
            if wants_a_terminal(error):
                raise KeyboardInterrupt(f"The debugger was left in the reward {reward.title}, {where}.") from None
            answer = failure_of(error, None, call.keywords(functions))
            _print(answer.evidence["Stack"])
        for value in answer.values if isinstance(answer, Scores) else [answer]:
            if isinstance(value, Failure):
                raise GaveUpError(f"The reward {reward.title} {value.what}, {where}. {value.advice}".rstrip())
        assert isinstance(answer, Scores)
        results.take(members, answer)
    return WeightedResults(reward.title, reward.weight, results)


def _warn(text: str) -> None:
    _print(f"warning: {text}\n")


def _print(text: str) -> None:
    sys.stderr.write(safe(scrub(text)))
