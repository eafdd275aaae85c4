"""Score rollouts with all of a run's rewards at once. What happens when one fails or hangs is in `runner.py`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from headway.config.config import Config
from headway.data.rows import Rows
from headway.errors import GaveUpError, InputError
from headway.events import Incident
from headway.rewards.calls import AdvantageCall, TrainerState
from headway.rewards.cohort import Cohort
from headway.rewards.pools import ADVANTAGE
from headway.rewards.results import RewardResults, WeightedResults, scored_groups
from headway.rewards.runner import RewardRunner
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import together
from headway.types import Failure, Floats, Group, Logged, Rollout
from headway.workers.calls import Scores, Signature
from headway.workers.outages import Outages
from headway.workers.pool import Pool

if TYPE_CHECKING:
    from headway.rewards.judge.runner import JudgeRunner

_OVERFLOW = Incident(
    kind="", summary="The weighted sum of the rewards is not finite.", action="", advice="Lower their weights."
)


class RewardManager:
    """The reward functions, reward models and judge of a run, and the pools in which they run."""

    def __init__(self, config: Config, reporter: Reporter, outages: Outages) -> None:
        self._config = config
        self._reporter = reporter
        self._outages = outages
        self._judge: JudgeRunner | None = None
        self._pools: Mapping[str, Pool] = {}
        self.runners: list[RewardRunner] = []

    async def start(self, pools: Mapping[str, Pool], *, patiently: bool) -> dict[str, Signature]:
        """Start the pools, given by function name, and try the judge. Return the signatures. Raises InputError.

        With `patiently`, a judge that is down is waited for.
        """
        config = self._config
        self._pools = pools
        signatures: dict[str, Signature] = {}
        for loaded in await together(pool.start() for pool in set(pools.values())):
            signatures |= loaded
        self.runners = [
            RewardRunner(reward, pools[reward.title], signatures[reward.title], config, self._reporter, self._outages)
            for reward in config.rewards
        ]
        if config.judge:
            from headway.rewards.judge.runner import JudgeRunner

            self._judge = JudgeRunner(config.judge, config.deadlines, self._reporter)
            await self._judge.client.remote.try_first(patiently=patiently)
        return signatures

    def check(self, rows: Rows) -> None:
        """Raise InputError if a reward needs a column that these rows lack."""
        for runner in self.runners:
            runner.check(rows.columns, rows.name)

    @property
    def scores_groups_apart(self) -> bool:
        """Whether a group can be scored without the others of its step."""
        return all(reward.batch != "step" for reward in self._config.rewards)

    def cohorts(self, size: int) -> list[Cohort]:
        """Return what `size` calls of `score` are to share, if their groups were drawn together."""
        return [Cohort(size) for _ in self.runners]

    async def score(
        self,
        sampled: list[list[Rollout]],
        state: TrainerState,
        rivals: list[Group] | None = None,
        cohorts: list[Cohort] | None = None,
    ) -> tuple[list[Group], Logged]:
        """Return the scored groups, and what the rewards measured.

        With `rivals`, the judge compares each rollout with the rival for its prompt, and not with its own group.
        """
        to_score = [rollout for group in sampled for rollout in group if not rollout.failure]
        rewards = await self.run_all(to_score, state, rivals, cohorts)
        groups = scored_groups(sampled, rewards, self._config, evaluating=state.evaluating)
        return groups, self._logged([reward.results for reward in rewards])

    async def custom_advantages(self, groups: Sequence[Floats]) -> list[Floats]:
        """Call the user's advantage function on each group's rewards. It gets two tries."""
        calls = [AdvantageCall(ADVANTAGE, rewards.tolist()) for rewards in groups]
        failure = None
        for _ in range(2):
            results = await self._pools[ADVANTAGE].map(calls, what=ADVANTAGE, seconds=self._config.deadlines.reward)
            values = [result.values if isinstance(result, Scores) else [result] for result in results]
            wrong = [value for group in values for value in group if not isinstance(value, float)]
            if not wrong:
                return [np.array(group) for group in values]
            failure = wrong[0] or Failure(kind="malformed", what="returned None")
        assert isinstance(failure, Failure)
        summary = f"{ADVANTAGE} {failure.what}."
        advice = "It must return one finite number for each reward."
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
        judge_client = self._judge.client if self._judge else None
        parts = [*set(self._pools.values()), judge_client]
        await together(part.close() for part in parts if part)

    async def run_all(
        self,
        rollouts: list[Rollout],
        state: TrainerState,
        rivals: list[Group] | None,
        cohorts: list[Cohort] | None = None,
    ) -> list[WeightedResults]:
        """Run every reward and the judge side by side, and add the agent's or the environment's own reward."""
        config = self._config
        when = "of the held-out data" if state.evaluating else f"at step {state.global_step + 1}"
        weights = [(runner.reward.title, runner.reward.weight) for runner in self.runners]
        pairs = zip(self.runners, cohorts or self.cohorts(1), strict=True)
        work = [runner.score(rollouts, state, when, cohort) for runner, cohort in pairs]
        if self._judge and config.judge:
            weights.append(("judge", config.judge.weight))
            work.append(self._judge.score(rollouts, when, rivals))
        results = await together(work)
        rewards = [WeightedResults(name, weight, own) for (name, weight), own in zip(weights, results, strict=True)]
        if any(rollout.own_reward is not None for rollout in rollouts):
            own = RewardResults(values={index: rollout.own_reward for index, rollout in enumerate(rollouts)})
            for index, rollout in enumerate(rollouts):
                if rollout.bad_reply:
                    own.extras[index]["bad_reply"] = rollout.bad_reply
            if config.agent:
                own.counts["bad_replies"] = len(own.extras)
            rewards.append(WeightedResults(config.own_reward_name, 1.0, own))
        return rewards

    def _logged(self, rewards: list[RewardResults]) -> Logged:
        """Return the values that were given to `log_metric`, and the judge's counts of tokens."""
        logged = defaultdict[str, list[float]](list)
        for results in rewards:
            for name, count in results.counts.items():
                logged[name].append(count)
            for name, value in results.metrics:
                if math.isfinite(value):
                    logged[f"logged/{name}"].append(value)
                else:
                    text = f"A reward logged {value} as {name}. The mean in logged/{name} leaves out such values."
                    self._reporter.warn_once(f"logged/{name}", text)
        return dict(logged)
