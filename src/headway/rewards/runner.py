"""One reward, made dependable: retry a lost call, find the guilty sample, and never turn a failure into a score."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headway.config.config import Config
from headway.config.tables import Reward
from headway.errors import InputError, did_you_mean
from headway.events import Incident
from headway.rewards import arguments, builtins
from headway.rewards.calls import RewardCall, TrainerState
from headway.rewards.results import RewardResults
from headway.rewards.server_outages import RewardServer, suggests_outage
from headway.runtime.reporter import Reporter
from headway.types import Failure, Rollout
from headway.utils.text import shorten
from headway.workers.calls import Scores, Signature, Value
from headway.workers.outages import MOST_OUTAGES, Outages
from headway.workers.pool import Pool, Result

_SUSPICIOUS = 4  # calls in a row that time out or lose their server, after which the rest wait until it has been tried
_HOPELESS = 8  # single samples in a row that time out, after which a reward that has never answered is given up
_ADVICE = {
    "overdue": "The stack shows where it stood. Bound that work, or raise deadlines.reward if it is only slow.",
    "memory": "Bound what it allocates, or raise user_code.memory_gb.",
    "raised": "Handle this input in the function. Return None for a reply to which the reward does not apply.",
    "malformed": "Return a list with, for each completion, a number, None, or a list of one number a token.",
    "not-finite": "Return a finite number, also for an empty reply, or None where the reward does not apply.",
}
_OTHERWISE = "If the signal did not come from outside, the last output shows where the function crashed or exited."


@dataclass(slots=True)
class _Scoring:
    """One reward's work on one list of attempts."""

    rollouts: Sequence[Rollout]
    state: TrainerState
    when: str
    results: RewardResults = field(default_factory=RewardResults)
    outages: int = 0  # waited out so far
    timeouts: int = 0  # of single samples, since the last success

    def of(self, members: list[int]) -> list[Rollout]:
        return [self.rollouts[member] for member in members]


Failed = list[tuple[list[int], Failure]]  # each call's attempts, by index, and how it failed


class RewardRunner:
    def __init__(
        self, reward: Reward, pool: Pool, signature: Signature, config: Config, reporter: Reporter, outages: Outages
    ) -> None:
        self.reward, self._pool, self._signature, self._reporter = reward, pool, signature, reporter
        self._seconds = None if reward.model else config.deadlines.reward  # a reward model reports progress instead
        self._server = RewardServer(reward.title, pool, self._seconds, outages)
        score = config.recovery.failed_score
        self._consequence = "was left out" if score is None else f"was given recovery.failed_score ({score})"
        self.proven = False  # whether this code has ever given a result of the right shape
        self._environments = bool(config.factories)

    @property
    def wants_environments(self) -> bool:
        return self._environments and self._signature.gets_columns and self._signature.takes("environments")

    def check(self, columns: Collection[str], data: str) -> None:
        """Refuse a function that the data cannot satisfy."""
        reward = self.reward
        for name in reward.columns:
            if name not in columns:
                raise InputError(
                    f'The reward {reward.title} renames the column "{name}", which {data} lacks.'
                    f"{did_you_mean(name, columns)} Its columns are: {', '.join(columns)}."
                )
        names = list(self._renamed(dict.fromkeys(columns)))
        if reward.use and reward.use.spec.isidentifier():
            builtins.check(reward.use.spec, reward.args, names, data)
        for warning in arguments.check(reward, self._signature, names + ["environments"] * self._environments, data):
            self._reporter.warn_once(warning, warning)

    async def score(self, rollouts: Sequence[Rollout], state: TrainerState, when: str) -> RewardResults:
        """Give every attempt a value or a Failure."""
        work, batches = _Scoring(rollouts, state, when), defaultdict[int, list[int]](list)
        values = work.results.values
        for index, rollout in enumerate(rollouts):
            batches[{"sample": index, "group": rollout.group, "step": 0}[self.reward.batch]].append(index)

        failed = await self._run(work, list(batches.values()))
        self._check_shape([*values.values(), *(failure for _, failure in failed)])
        for members, failure in failed:
            await self._report(work, members, failure, "Trying again in a fresh process.")
        await self._pool.retire({failure.pid for _, failure in failed})
        failed = await self._run(work, [members for members, _ in failed])
        if self.reward.split:
            failed = await self._split(work, failed)
        for members, failure in failed:
            values |= dict.fromkeys(members, failure)
        await self._spare_prompts(work)
        for index, value in sorted(values.items()):
            if isinstance(value, Failure):
                await self._report(work, [index], value)
        return work.results

    async def _split(self, work: _Scoring, failed: Failed) -> Failed:
        """Try the samples of failed calls one by one, and return those that fail alone."""
        suspects = [members for members, _ in failed if len(members) > 1]
        failed = [entry for entry in failed if len(entry[0]) == 1] + await self._run(work, _singly(suspects))
        # A score may depend on the rest of the batch, so those that passed are scored together if they can be.
        passed = [[n for n in members if n in work.results.values] for members in suspects]
        again = [rest for rest, members in zip(passed, suspects, strict=True) if 1 < len(rest) < len(members)]
        for members, failure in await self._run(work, again):
            await self._report(work, members, failure, "They keep the scores that each got alone.")
        return failed

    async def _spare_prompts(self, work: _Scoring) -> None:
        """Hold a wholly failed group against its prompt only if the reward still works on other input."""
        values = work.results.values
        scored = {a.group for n, a in enumerate(work.rollouts) if not isinstance(values[n], Failure)}
        lost = [n for n, rollout in enumerate(work.rollouts) if rollout.group not in scored]
        if lost and not work.state.evaluating and not await self._server.works(work.state):
            values |= {n: replace(value, remote=True) for n in lost if isinstance(value := values[n], Failure)}

    async def _run(self, work: _Scoring, calls: list[list[int]]) -> Failed:
        """Make the calls, and return those that failed. Those that an outage spoiled are made again once it is over."""
        failed: Failed = []
        while calls:
            fresh, calls = await self._run_until_trouble(work, calls)
            suspect = [entry for entry in fresh if suggests_outage(entry[1])]
            if suspect and work.outages < MOST_OUTAGES and await self._wait_if_down(work, suspect):
                work.outages, work.timeouts = work.outages + 1, 0
                calls = [members for members, _ in fresh] + calls
                continue
            failed += fresh
            # Slow samples end last, and together. So where others may be fine, it takes more than a pool's worth.
            limit = _HOPELESS + 2 * self._pool.size * self._server.has_answered
            if calls and suspect and work.timeouts >= limit and len({a.group for a in work.rollouts}) > 1:
                raise await self._give_up(work, *suspect[-1])
        return failed

    async def _run_until_trouble(self, work: _Scoring, calls: list[list[int]]) -> tuple[Failed, list[list[int]]]:
        """Return the calls that failed, and those that were put off because several in a row suggested an outage."""
        in_a_row, singles = 0, all(len(members) == 1 for members in calls)

        def trouble(result: Result) -> bool:
            nonlocal in_a_row
            if isinstance(result, Scores):
                in_a_row = work.timeouts = 0
            elif suggests_outage(result):
                in_a_row += 1
                work.timeouts += singles and result.kind == "overdue"
            return in_a_row >= _SUSPICIOUS

        requests = [self._request(work, members) for members in calls]
        what = f"the reward {self.reward.title}"
        results = await self._pool.map(requests, what=what, seconds=self._seconds, enough=trouble)
        for members, request, result in zip(calls, requests, results, strict=True):
            if isinstance(result, Scores):
                work.results.take(members, result)
                self._server.note_success(request, result)
                for topic, warning in result.warnings.items():
                    self._reporter.warn_once(f"{what} {topic}", f"The reward {self.reward.title} {warning}")
        pairs = list(zip(calls, results, strict=True))
        failed = [(members, result) for members, result in pairs if isinstance(result, Failure)]
        return failed, [members for members, result in pairs if result is None]

    async def _wait_if_down(self, work: _Scoring, suspect: Failed) -> bool:
        calls = [members for members, _ in suspect]
        trials = (_singly(calls) if self.reward.split else calls)[:_HOPELESS]
        return await self._server.wait_if_down(
            [failure for _, failure in suspect], [self._request(work, members) for members in trials]
        )

    def _renamed(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        new_names = self.reward.columns
        kept = {name: value for name, value in columns.items() if name not in new_names}
        return kept | {new: columns[old] for old, new in new_names.items() if old in columns}

    def _request(self, work: _Scoring, members: list[int]) -> RewardCall:
        rollouts, signature = work.of(members), self._signature
        rows = [self._renamed(rollout.task.columns) for rollout in rollouts]
        everything = self.reward.dialect != "trl"
        columns = {name: [row[name] for row in rows] for name in rows[0] if everything or signature.takes(name)}
        if self.wants_environments:
            columns["environments"] = [rollout.environment for rollout in rollouts]
        return RewardCall(
            name=self.reward.title,
            prompts=[rollout.task.prompt for rollout in rollouts],
            completions=[rollout.for_reward(raw=self.reward.raw) for rollout in rollouts],
            completion_ids=[rollout.completion.ids for rollout in rollouts],
            prompt_ids=[rollout.task.prompt_ids for rollout in rollouts],
            finishes=[rollout.completion.finish for rollout in rollouts],
            groups=[rollout.group for rollout in rollouts],
            columns=columns,
            args=self.reward.args,
            state=work.state,
        )

    def _check_shape(self, results: list[Value]) -> None:
        malformed = [result for result in results if isinstance(result, Failure) and result.kind == "malformed"]
        if malformed and not self.proven and len(malformed) == len(results):
            advice = malformed[0].advice or _ADVICE["malformed"]
            raise InputError(f"The reward {self.reward.title} {malformed[0].what}. {advice}")
        self.proven |= not all(isinstance(result, Failure) for result in results)

    async def _report(self, work: _Scoring, members: list[int], failure: Failure, retry: str = "") -> None:
        """retry: what is done next, if the episode is not lost yet."""
        incident = self._incident(work, members, failure)
        every_time = failure.kind == "frozen" or "SIGKILL" in failure.what
        if retry:
            incident = replace(incident, kind=f"{incident.kind}-retried", action=retry)
            await self._reporter.incident(incident, every_time=every_time)
        else:
            incident = replace(incident, action=f"That episode {self._consequence}.")
            await self._reporter.episode_failed(incident, every_time=every_time)

    async def _give_up(self, work: _Scoring, members: list[int], failure: Failure) -> Exception:
        action = f"Gave up, because {work.timeouts} single samples timed out with no success between them."
        incident = self._incident(work, members, failure)
        return await self._reporter.giving_up(replace(incident, kind="gave-up-rewards", action=action))

    def _incident(self, work: _Scoring, members: list[int], failure: Failure) -> Incident:
        rollouts, name = work.of(members), self.reward.title
        first, texts = rollouts[0].task, [rollout.text for rollout in rollouts[:16]]
        inputs = {"prompt": first.prompt, "columns": first.columns, "completions": texts}
        completions = "a reply" if len(rollouts) == 1 else f"{len(rollouts)} replies"
        process = f" (pid {failure.pid})" if failure.pid else ""
        what = shorten(failure.what, 300)
        return Incident(
            kind=f"reward-{name}-{failure.kind}",
            summary=f"The reward {name}{process} {what}, on {completions} to row {first.row} {work.when}.",
            action="",
            advice=failure.advice or _ADVICE.get(failure.kind, _OTHERWISE),
            evidence={**failure.evidence, "Input": json.dumps(inputs, indent=1, ensure_ascii=False, default=str)},
            step=work.state.global_step + (not work.state.evaluating),
        )


def _singly(calls: list[list[int]]) -> list[list[int]]:
    """Return a call for each sample. The batches take turns, so that one bad prompt cannot look like an outage."""
    return [[member] for _, member in sorted((place, n) for members in calls for place, n in enumerate(members))]
