"""All of a run's user code and remotes, and the sum of its rewards."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from headway.agents import worker_calls
from headway.agents.runner import EpisodeRunner
from headway.algorithms.advantages import overlong_penalty
from headway.config.config import Config
from headway.config.functions import Function
from headway.config.tables import Reward
from headway.data.rows import Rows
from headway.errors import GaveUpError, InputError
from headway.events import Incident
from headway.model_ref import ModelRef, no_hub_kernels
from headway.rewards.runner import RewardResults, RewardRunner, Rollout
from headway.runtime.launch.launcher import LocalSite, Site
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import together
from headway.types import Floats, Group, Score
from headway.utils import machine
from headway.workers.calls import (
    LARGEST_REWARD,
    AdvantageCall,
    DialectSpec,
    Failure,
    RewardModelSpec,
    RewardSpec,
    Scores,
    Setup,
    Signature,
    Spec,
    TrainerState,
)
from headway.workers.outages import Outages
from headway.workers.pool import Pool
from headway.workers.run_code import RunCode

if TYPE_CHECKING:
    from headway.rewards.judge.runner import JudgeRunner

_OVERFLOW = Incident(
    kind="", summary="The weighted sum of the rewards is not finite.", action="", advice="Lower their weights."
)
_ADVANTAGE, _LOSS = "algorithm.advantage", "algorithm.loss"


class RewardManager:
    def __init__(
        self, config: Config, reporter: Reporter, site: Callable[[], Site], device: str, *, restarted: bool
    ) -> None:
        """site() says where the next process of the shared pool goes. Those tied to a device or port stay here.

        device: that of a reward model which names none.
        """
        self._site, self._device = site, device
        self._config, self._reporter, self._restarted = config, reporter, restarted
        self._judge: JudgeRunner | None = None
        self.stage: EpisodeRunner | None = None
        self._pools: dict[str, Pool] = {}  # by function name; several may share one
        self.runners: list[RewardRunner] = []
        self.outages = Outages(config.deadlines, reporter)
        self._code = RunCode(reporter, config.deadlines.stall)

    @property
    def code(self) -> str:
        """A hash of all the user's code. Compare a stored one through `has_code`."""
        return self._code.fingerprint

    @property
    def user_files(self) -> Mapping[str, bytes]:
        """The user's source files, as the run began with them."""
        return self._code.files

    def has_code(self, stored: str) -> bool:
        """Return whether a hash in a run folder, of any format, is that of this code."""
        return self._code.matches(stored)

    async def start(self, search_path: list[str], models: Mapping[str, ModelRef], tokenizer: ModelRef) -> None:
        """Import every function, load every reward model and try every remote. Raises InputError."""
        config = self._config
        limit = config.user_code.memory_gb * 2**30 if config.user_code.memory_gb else machine.memory_bytes() / 4
        launch = Launch(
            role="user-code",
            module="headway.workers.worker",
            patience=config.patience,
            folder=self._reporter.folder,
            memory_limit=limit,
        )
        parts = {_ADVANTAGE: config.algorithm.advantage, _LOSS: config.algorithm.loss}  # the loss is only tried here
        shared: dict[str, Spec] = {name: part for name, part in parts.items() if isinstance(part, Function)}
        classes = {worker_calls.environment_key(name): factory for name, factory in config.factories.items()}

        def pool(
            launch: Launch, functions: Mapping[str, Spec], size: int, site: Callable[[], Site] = LocalSite
        ) -> Pool:
            setup = Setup(functions, search_path, self._code.began, classes)
            return Pool(launch, setup, size, self._reporter, site, user_files=self._code.files)

        for reward in config.rewards:
            function: Spec | None = RewardSpec(reward.use, reward.args) if reward.use else None
            if reward.use and reward.dialect != "trl":
                trusted = config.trust_remote_code
                function = DialectSpec(
                    function=reward.use,
                    dialect=reward.dialect,
                    args=reward.args,
                    tokenizer=tokenizer,
                    trust_remote_code=trusted,
                )
            if function and not (reward.workers or reward.device):
                shared[reward.title] = function
                continue
            own = (
                replace(launch, environment=_visible(reward.device))
                if reward.use
                else replace(launch, memory_limit=None, environment=no_hub_kernels())
            )
            spec = function or self._model_spec(reward, models)
            self._pools[reward.title] = pool(own, {reward.title: spec}, reward.workers or 1)
        if shared:
            size = config.user_code.workers or max(4, min(16, machine.cores()))
            self._pools |= dict.fromkeys(shared, pool(launch, shared, size, self._site))
        answers = await together(pool.start() for pool in set(self._pools.values()))
        signatures = {name: signature for answer in answers for name, signature in answer.items()}
        self.runners = [
            RewardRunner(
                reward, self._pools[reward.title], signatures[reward.title], config, self._reporter, self.outages
            )
            for reward in config.rewards
        ]
        if config.judge:
            from headway.rewards.judge.runner import JudgeRunner

            self._judge = JudgeRunner(config.judge, config.deadlines, self._reporter)
            await self._judge.client.remote.try_first(patiently=self._restarted)
        episodes: Mapping[str, Signature] = {}
        if config.multi_turn:
            self.stage = EpisodeRunner(config, launch, self._reporter, self._site, self.outages)
            snapshots = any(runner.wants_environments for runner in self.runners)
            episodes = await self.stage.start(search_path, self._code, patiently=self._restarted, snapshots=snapshots)
        await self._code.identify(config.rewards, signatures, episodes)

    def check(self, rows: Rows) -> None:
        for runner in self.runners:
            runner.check(rows.columns, rows.name)

    async def score(
        self, sampled: list[list[Rollout]], state: TrainerState, baseline: list[Group] | None
    ) -> tuple[list[Group], dict[str, float]]:
        """Return the scored groups, and what the rewards measured. An evaluation has a baseline, for the judge."""
        held_out, rollouts = (
            baseline is not None,
            [rollout for group in sampled for rollout in group if not rollout.lost],
        )
        await self._code.warn_of_edits()
        when = "of the held-out data" if held_out else f"at step {state.global_step + 1}"
        sources = [(runner.reward.title, runner.reward.weight) for runner in self.runners]
        work = [runner.score(rollouts, state, when) for runner in self.runners]
        if self._judge and self._config.judge:
            sources.append(("judge", self._config.judge.weight))
            work.append(self._judge.score(rollouts, when, baseline))
        verdicts = await together(work)
        if any(rollout.own_reward is not None for rollout in rollouts):
            sources.append(("agent" if self._config.agent else "environment", 1.0))
            verdicts.append(RewardResults(values={n: rollout.own_reward for n, rollout in enumerate(rollouts)}))
        scores = {a: self._combine(sources, verdicts, index, a, held_out) for index, a in enumerate(rollouts)}
        nothing = self._config.recovery.failed_score
        groups = [
            Group(
                task=group[0].task,
                completions=[rollout.completion for rollout in group],
                texts=[rollout.text for rollout in group],
                scores=[
                    Score(total=nothing, failure=a.lost.what, remote=a.lost.remote) if a.lost else scores[a]
                    for a in group
                ],
                version=state.global_step,
            )
            for group in sampled
        ]
        logged = defaultdict[str, list[float]](list)
        for name, value in (entry for verdict in verdicts for entry in verdict.metrics):
            if math.isfinite(value):
                logged[f"logged/{name}"].append(value)
            else:
                text = f"A reward logged {value} as {name}. The mean in logged/{name} leaves out such values."
                self._reporter.warn_once(f"logged/{name}", text)
        counts = {name: count for verdict in verdicts for name, count in verdict.counts.items()}
        return groups, {name: fmean(values) for name, values in logged.items()} | counts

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

    async def give_up(self, why: str, step: int | None = None) -> GaveUpError:
        """Return the error that ends a run whose rewards keep failing, with the latest failure as its example."""
        example = self._reporter.last_failure or _OVERFLOW
        incident = replace(example, kind="gave-up-rewards", action=f"Gave up, because {why}.", step=step)
        return await self._reporter.giving_up(incident)

    async def close(self) -> None:
        parts = [*set(self._pools.values()), self.stage, self._judge and self._judge.client]
        await together(part.close() for part in parts if part)

    def _combine(
        self,
        sources: list[tuple[str, float]],
        verdicts: list[RewardResults],
        index: int,
        rollout: Rollout,
        held_out: bool,
    ) -> Score:
        parts: dict[str, float | None] = {}
        extras: dict[str, Any] = {}
        total, per_token, failures, remote, completion = 0.0, None, [], False, rollout.completion
        for (name, weight), verdict in zip(sources, verdicts, strict=True):
            value = verdict.values[index]
            extras |= verdict.extras.get(index, {})
            if isinstance(value, Failure):
                failures.append(value.describe(name))
                remote, value = remote or value.remote, None
            elif isinstance(value, list):
                tokens = np.array(value)[completion.sampled]
                per_token = weight * tokens + (0.0 if per_token is None else per_token)
                value = float(tokens.sum())
            parts[name] = value
            total += weight * (value or 0.0)
        if failures or not abs(total) < LARGEST_REWARD:
            failure = "; ".join(failures) or "the weighted sum overflowed"
            return Score(
                total=self._config.recovery.failed_score, parts=parts, failure=failure, extras=extras, remote=remote
            )
        if all(part is None for part in parts.values()):
            return Score(total=None, parts=parts, extras=extras)
        algorithm, limit = self._config.algorithm, self._config.sampling.max_new_tokens
        if algorithm.overlong_penalty and not held_out:
            buffer = algorithm.overlong_buffer or max(1, limit // 5)
            parts["overlong"] = penalty = overlong_penalty(
                max(completion.turns, default=0), limit, buffer, algorithm.overlong_penalty
            )
            total += penalty
        return Score(total=total, parts=parts, per_token=per_token, extras=extras)

    def _device_of(self, reward: Reward) -> str:
        if reward.device:
            return reward.device
        # A GPU that torch cannot use is no error unless it was asked for, and `auto` means the first anyway.
        return "auto" if self._device == "cuda:0" and self._config.device == "auto" else self._device

    def _model_spec(self, reward: Reward, models: Mapping[str, ModelRef]) -> RewardModelSpec:
        assert reward.model
        return RewardModelSpec(
            model=models[reward.model],
            tokenizer=models[reward.tokenizer or reward.model],
            label=reward.label,
            logit=reward.logit,
            device=self._device_of(reward),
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
