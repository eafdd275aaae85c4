"""All of a run's user code: its pools, and the sum of its rewards."""

from __future__ import annotations

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from headway.algo.advantages import overlong_penalty
from headway.core import machine
from headway.core.config import Config, Reward
from headway.core.errors import GaveUpError, InputError
from headway.core.events import Incident
from headway.core.functions import Function
from headway.core.sources import Source
from headway.core.types import Floats, Group, Reply, Score, Task
from headway.rollout.calls import LARGEST_REWARD, AdvantageCall, Failure, RewardModelSpec, Scores, Setup, TrainerState
from headway.rollout.data import Rows
from headway.rollout.pool import Pool
from headway.rollout.rewards import Attempt, RewardRunner, Verdicts
from headway.runtime.child import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import together

_ADVANTAGE, _LOSS = "algorithm.advantage", "algorithm.loss"


class Scorer:
    def __init__(self, config: Config, reporter: Reporter) -> None:
        self._config, self._reporter = config, reporter
        self._pools: dict[str, Pool] = {}  # by function name; several may share one
        self.runners: list[RewardRunner] = []
        self.code = ""  # a hash of all the code

    async def start(self, search_path: list[str], models: Mapping[str, Source]) -> None:
        """Import every function, and load every reward model from its source. Raises InputError."""
        config = self._config
        limit = config.user_code.memory_gb * 2**30 if config.user_code.memory_gb else machine.memory_bytes() / 4
        launch = Launch(
            role="user-code",
            module="headway.rollout.worker",
            patience=config.patience,
            folder=self._reporter.folder,
            memory_limit=limit,
        )
        parts = {_ADVANTAGE: config.algorithm.advantage, _LOSS: config.algorithm.loss}  # the loss is only tried here
        shared = {name: part for name, part in parts.items() if isinstance(part, Function)}
        for reward in config.rewards:
            if reward.use and not (reward.workers or reward.device):
                shared[reward.title] = reward.use
                continue
            own = (
                replace(launch, environment=_visible(reward.device))
                if reward.use
                else replace(launch, memory_limit=None)
            )
            setup = Setup({reward.title: reward.use or self._model_spec(reward, models)}, search_path)
            self._pools[reward.title] = Pool(own, setup, reward.workers or 1, self._reporter)
        if shared:
            size = config.user_code.workers or max(4, min(16, machine.cores()))
            self._pools |= dict.fromkeys(shared, Pool(launch, Setup(shared, search_path), size, self._reporter))
        answers = await together(pool.start() for pool in set(self._pools.values()))
        signatures = {name: signature for answer in answers for name, signature in answer.items()}
        self.runners = [
            RewardRunner(reward, self._pools[reward.title], signatures[reward.title], config, self._reporter)
            for reward in config.rewards
        ]
        code = [signatures[name].fingerprint for name in sorted(signatures)], [repr(r.args) for r in config.rewards]
        self.code = hashlib.sha256(repr(code).encode()).hexdigest()[:16]

    def check(self, rows: Rows) -> None:
        for runner in self.runners:
            runner.check(rows.columns, rows.name)

    async def score(
        self, sampled: Sequence[tuple[Task, list[Reply], list[str]]], state: TrainerState, *, held_out: bool
    ) -> tuple[list[Group], dict[str, float]]:
        """Return the scored groups, and the means of what the rewards gave to log_metric."""
        attempts = [
            Attempt(group=number, task=task, reply=reply, text=text)
            for number, (task, replies, texts) in enumerate(sampled)
            for reply, text in zip(replies, texts, strict=True)
        ]
        when = "of the held-out data" if held_out else f"at step {state.global_step + 1}"
        verdicts = await together(runner.score(attempts, state, when) for runner in self.runners)
        scores = (self._combine(verdicts, index, attempt.reply, held_out) for index, attempt in enumerate(attempts))
        groups = [
            Group(
                task=task,
                replies=replies,
                texts=texts,
                scores=[next(scores) for _ in replies],
                version=state.global_step,
            )
            for task, replies, texts in sampled
        ]
        logged = defaultdict[str, list[float]](list)
        for name, value in (entry for verdict in verdicts for entry in verdict.metrics):
            logged[f"logged/{name}"] += [value] if math.isfinite(value) else []
        return groups, {name: fmean(values) for name, values in logged.items() if values}

    async def advantages(self, groups: Sequence[Floats]) -> list[Floats]:
        """Call the user's advantage function on each group's rewards."""
        calls, failure = [AdvantageCall(_ADVANTAGE, rewards.tolist()) for rewards in groups], None
        for _ in range(2):
            results = await self._pools[_ADVANTAGE].map(calls, what=_ADVANTAGE, seconds=self._config.deadlines.reward)
            values = [result.values if isinstance(result, Scores) else [result] for result in results]
            wrong = [value for group in values for value in group if not isinstance(value, float)]
            if not wrong:
                return [np.array(group) for group in values]
            failure = wrong[0] or Failure(kind="malformed", what="returned None")
        assert isinstance(failure, Failure)
        summary, advice = f"{_ADVANTAGE} {failure.what}.", "It must return one finite number for each reward."
        if failure.kind == "malformed":
            raise InputError(f"{summary} {advice}")
        incident = Incident(
            kind="gave-up-advantage", summary=summary, action="Gave up.", advice=advice, evidence=failure.evidence
        )
        raise await self._reporter.giving_up(incident)

    async def give_up(self, why: str) -> GaveUpError:
        """Return the error that ends a run whose rewards keep failing, with the latest failure as its example."""
        example = next(runner.last_incident for runner in self.runners if runner.last_incident)
        incident = replace(example, kind="gave-up-rewards", action=f"Gave up, because {why}.")
        return await self._reporter.giving_up(incident)

    async def close(self) -> None:
        await together(pool.close() for pool in set(self._pools.values()))

    def _combine(self, verdicts: list[Verdicts], index: int, reply: Reply, held_out: bool) -> Score:
        parts: dict[str, float | None] = {}
        extras: dict[str, Any] = {}
        total, per_token, failure = 0.0, None, None
        for reward, verdict in zip(self._config.rewards, verdicts, strict=True):
            value = verdict.values[index]
            extras |= verdict.extras.get(index, {})
            if isinstance(value, Failure):
                failure, value = failure or f"{reward.title}: {value.kind}", None
            elif isinstance(value, list):
                tokens = np.array(value)[reply.sampled]
                per_token = reward.weight * tokens + (0.0 if per_token is None else per_token)
                value = float(tokens.sum())
            parts[reward.title] = value
            total += reward.weight * (value or 0.0)
        if failure or not abs(total) < LARGEST_REWARD:
            failure = failure or "the weighted sum overflowed"
            return Score(total=self._config.recovery.failed_score, parts=parts, failure=failure, extras=extras)
        if all(part is None for part in parts.values()):
            return Score(total=None, parts=parts, extras=extras)
        algorithm, limit = self._config.algorithm, self._config.sampling.max_new_tokens
        if algorithm.overlong_penalty and not held_out:
            buffer = algorithm.overlong_buffer or max(1, limit // 5)
            parts["overlong"] = penalty = overlong_penalty(len(reply.ids), limit, buffer, algorithm.overlong_penalty)
            total += penalty
        return Score(total=total, parts=parts, per_token=per_token, extras=extras)

    def _model_spec(self, reward: Reward, models: Mapping[str, Source]) -> RewardModelSpec:
        assert reward.model
        return RewardModelSpec(
            model=models[reward.model],
            tokenizer=models[reward.tokenizer or reward.model],
            label=reward.label,
            logit=reward.logit,
            device=reward.device or self._config.device,
            batch_size=reward.batch_size,
            trust_remote_code=self._config.trust_remote_code,
        )


def _visible(device: str | None) -> dict[str, str]:
    """Return the environment in which a process sees only this device, as `cuda:0`."""
    if device is None or device == "auto":
        return {}
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    index, visible = int(device.partition(":")[2] or 0), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and index >= len(names := [name for name in visible.split(",") if name]):
        raise InputError(f'A reward\'s device is "{device}", but CUDA_VISIBLE_DEVICES lists {len(names)} GPUs.')
    return {"CUDA_VISIBLE_DEVICES": str(index) if visible is None else names[index]}
