"""Run one reward on a list of rollouts, and recover when it hangs, crashes or raises. A failure never becomes a score.

What happens when a reward hangs, in order:

1. The reward never runs in the controller. Each call, by default one group's completions, goes to a worker process
   (workers/pool.py) with a deadline of `deadlines.reward`, by default 60 s. A reward model has no such deadline, and
   must keep reporting progress instead.
2. The deadline is enforced, and the process killed, in runtime/process/child.py. There the worker's parent watches it
   from outside, so even a hang in C code is caught. Once the call is overdue (progress_monitor.py, beside it, keeps the
   time), `Child` takes the worker's stack, and kills the worker and every process that it started.
3. The pool returns a `Failure` of kind "overdue", which holds that stack. It starts new workers as calls need them.
4. The cause may be a server that the reward calls, so a call that succeeded earlier, if there is one, is repeated
   (server_outages.py). If that fails too, the run waits for the server and then makes the failed calls again, or stops
   after `deadlines.outage` seconds. See `_run`.
5. Otherwise the failure is recorded as an incident, with the stack, the input and the command that replays it
   (store/incident_inputs.py). The call is tried once more in another process. See `score`.
6. If it fails again, its completions are scored one by one to find those that hang, unless the reward has
   `split = false`. The others are then scored together again. See `_split`.
7. A completion that still fails keeps its `Failure` in place of a value, and gets an incident. Its episode is left out
   of training, or given `recovery.failed_score` if that is set (results.py). The step goes on.
8. A prompt whose whole group keeps failing, while the reward works on other input, is set aside (data/loader.py).
9. The run stops with GaveUpError if the reward keeps failing: here, when many single completions time out with no
   success between them (`_run`); in controller/rollouts/batches.py, when a step finds nothing to train on; and in
   controller/health.py, when over `recovery.max_failed` of the episodes fail in `recovery.patience` steps in a row.

A reward that raises, crashes or uses too much memory takes the same path from step 5, or from step 4 if it failed to
reach its server.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace

from headway.config.config import Config
from headway.config.tables import Reward
from headway.errors import InputError
from headway.events import Incident
from headway.rewards.calls import RewardCall, TrainerState
from headway.rewards.cohort import Cohort
from headway.rewards.requests import RewardRequests
from headway.rewards.results import RewardResults
from headway.rewards.server_outages import RewardServer, suggests_outage
from headway.runtime.reporter import Reporter
from headway.store.incident_inputs import FailedCall, RewardIncident
from headway.types import Failure, Rollout
from headway.utils.text import shorten
from headway.workers.calls import Scores, Signature, Value
from headway.workers.outages import MOST_OUTAGES, Outages
from headway.workers.pool import Pool, Result

# After this many calls in a row time out or lose their server, the rest wait until the server has been probed.
_FAILURES_BEFORE_PROBE = 4
# After this many single samples in a row time out, a reward that has never answered is given up.
_TIMEOUTS_BEFORE_GIVING_UP = 8
_MOST_TRIALS = 8  # failed calls with which the server is probed in turn, if no call has succeeded yet
_ADVICE = {
    "overdue": "The stack shows where it stood. Bound that work, or raise deadlines.reward if it is only slow.",
    "memory": "Bound what it allocates, or raise user_code.memory_gb.",
    "raised": "Handle this input in the function. Return None for a reply to which the reward does not apply.",
    "malformed": "Return a list with, for each completion, a number, None, or a list of one number a token.",
    "not-finite": "Return a finite number, also for an empty reply, or None where the reward does not apply.",
}
_CRASH_ADVICE = "If the signal did not come from outside, the last output shows where the function crashed or exited."


@dataclass(slots=True)
class _Scoring:
    """One reward's work on one list of rollouts. A call is given as its `members`: indices into that list."""

    rollouts: Sequence[Rollout]
    state: TrainerState
    when: str  # for messages, such as "at step 3"
    cohort: Cohort
    results: RewardResults = field(default_factory=RewardResults)
    outages: int = 0  # waited out so far
    tried: bool = False  # whether its first calls have been made

    def rollouts_of(self, members: list[int]) -> list[Rollout]:
        return [self.rollouts[member] for member in members]


Failed = list[tuple[list[int], Failure]]  # each call's rollouts, by index, and how it failed


class RewardRunner:
    """Calls one reward function or reward model in its pool of workers, and retries and reports its failures."""

    def __init__(
        self, reward: Reward, pool: Pool, signature: Signature, config: Config, reporter: Reporter, outages: Outages
    ) -> None:
        self.reward = reward
        self._pool = pool
        self.requests = RewardRequests(reward, signature, has_environments=bool(config.factories))
        self._config = config
        self._reporter = reporter
        self._seconds = None if reward.model else config.deadlines.reward  # a reward model reports progress instead
        self._server = RewardServer(reward.title, pool, self._seconds, outages)
        score = config.recovery.failed_score
        self._consequence = "was left out" if score is None else f"was given recovery.failed_score ({score})"
        self.proven = False  # whether this code has ever given a result of the right shape
        self._has_worked = False  # likewise, since the controller started

    def check(self, columns: Collection[str], data: str) -> None:
        """Refuse a function that the data cannot satisfy."""
        for warning in self.requests.check(columns, data):
            self._reporter.warn_once(warning, warning)

    async def score(self, rollouts: Sequence[Rollout], state: TrainerState, when: str, cohort: Cohort) -> RewardResults:
        """Give every rollout a value or a Failure. The rollouts are one member of `cohort`."""
        work = _Scoring(rollouts, state, when, cohort)
        values = work.results.values
        if not rollouts:
            await self._note_first_try(work)

        failed = await self._run(work, self.requests.batches(rollouts))
        self._check_shape([*values.values(), *(failure for _, failure in failed)])

        for members, failure in failed:
            await self._report(work, members, failure, "Trying again in a fresh process.")
        await self._pool.retire({failure.pid for _, failure in failed})
        failed = await self._run(work, [members for members, _ in failed])

        if self.reward.split:
            failed = await self._split(work, failed)

        for members, failure in failed:
            values |= dict.fromkeys(members, failure)
        await self._excuse_prompts_if_broken(work)
        for index, value in sorted(values.items()):
            if isinstance(value, Failure):
                await self._report(work, [index], value)
        cohort.unfinished -= 1
        return work.results

    async def _note_first_try(self, work: _Scoring) -> None:
        """If the reward has never worked in this process, wait to see whether it does on another group."""
        if any(not isinstance(value, Failure) for value in work.results.values.values()):
            self._has_worked = self.proven = True
        if not work.tried:
            work.tried = True
            await work.cohort.tried(works=self._has_worked)

    async def _split(self, work: _Scoring, failed: Failed) -> Failed:
        """Try the samples of failed calls one by one, and return those that fail alone."""
        batches = [members for members, _ in failed if len(members) > 1]
        failed_alone = [(members, failure) for members, failure in failed if len(members) == 1]
        failed_alone += await self._run(work, _one_call_per_sample(batches))

        # A score may depend on the rest of the batch, so those that passed are scored together if they can be.
        regrouped = []
        for members in batches:
            passed = [member for member in members if member in work.results.values]
            if 1 < len(passed) < len(members):
                regrouped.append(passed)
        for members, failure in await self._run(work, regrouped):
            await self._report(work, members, failure, "They keep the scores that each got alone.")
        return failed_alone

    async def _excuse_prompts_if_broken(self, work: _Scoring) -> None:
        """Mark the failures of wholly failed groups as `remote`, unless the reward still works on other input.

        A remote failure does not count against its prompt, so a broken reward gets no prompt set aside.
        """
        values = work.results.values
        groups = [rollout.group for rollout in work.rollouts]
        scored_groups = {group for index, group in enumerate(groups) if not isinstance(values[index], Failure)}
        unscored = [index for index, group in enumerate(groups) if group not in scored_groups]
        if not unscored or work.state.evaluating or await self._server.works(work.state):
            return
        for index in unscored:
            value = values[index]
            if isinstance(value, Failure):
                values[index] = replace(value, remote=True)

    async def _run(self, work: _Scoring, calls: list[list[int]]) -> Failed:
        """Make the calls, and return those that failed. Those that an outage spoiled are made again once it is over."""
        failed: Failed = []
        while calls:
            await self._server.ready()
            just_failed, calls = await self._run_until_trouble(work, calls)
            await self._note_first_try(work)
            suspect = [(members, failure) for members, failure in just_failed if suggests_outage(failure)]
            if suspect and work.outages < MOST_OUTAGES and await self._wait_if_down(work, suspect):
                work.outages += 1
                work.cohort.timeouts = 0
                calls = [members for members, _ in just_failed] + calls
                continue
            failed += just_failed
            more_to_try = bool(calls) or work.cohort.unfinished > 1
            if more_to_try and suspect and self._always_times_out(work):
                members, failure = suspect[-1]
                raise await self._give_up(work, members, failure)
        return failed

    def _always_times_out(self, work: _Scoring) -> bool:
        """Return whether so many single samples have timed out in a row that the rest are not worth trying."""
        limit = _TIMEOUTS_BEFORE_GIVING_UP
        if self._server.has_answered:
            # Slow samples end last, and together. So where others may be fine, it takes more than a pool's worth.
            limit += 2 * self._pool.size
        several_prompts = work.cohort.size > 1 or len({rollout.group for rollout in work.rollouts}) > 1
        return work.cohort.timeouts >= limit and several_prompts

    async def _run_until_trouble(self, work: _Scoring, calls: list[list[int]]) -> tuple[Failed, list[list[int]]]:
        """Return the calls that failed, and those that were put off because several in a row suggested an outage."""
        in_a_row = 0
        single_samples = all(len(members) == 1 for members in calls)

        def trouble(result: Result) -> bool:
            nonlocal in_a_row
            if isinstance(result, Scores):
                in_a_row = 0
                work.cohort.timeouts = 0
            elif suggests_outage(result):
                in_a_row += 1
                if single_samples and result.kind == "overdue":
                    work.cohort.timeouts += 1
            return in_a_row >= _FAILURES_BEFORE_PROBE

        requests = [self._request(work, members) for members in calls]
        what = f"the reward {self.reward.title}"
        results = await self._pool.map(requests, what=what, seconds=self._seconds, enough=trouble)
        failed: Failed = []
        postponed = []
        for members, request, result in zip(calls, requests, results, strict=True):
            if isinstance(result, Scores):
                work.results.take(members, result)
                self._server.note_success(request, result)
                for topic, warning in result.warnings.items():
                    self._reporter.warn_once(f"{what} {topic}", f"The reward {self.reward.title} {warning}")
            elif isinstance(result, Failure):
                failed.append((members, result))
            elif result is None:
                postponed.append(members)
        return failed, postponed

    async def _wait_if_down(self, work: _Scoring, suspect: Failed) -> bool:
        """Wait for the reward's server if it is down, and return whether it was."""
        calls = [members for members, _ in suspect]
        if self.reward.split:
            calls = _one_call_per_sample(calls)
        trials = [self._request(work, members) for members in calls[:_MOST_TRIALS]]
        failures = [failure for _, failure in suspect]
        return await self._server.wait_if_down(failures, trials)

    def _request(self, work: _Scoring, members: list[int]) -> RewardCall:
        return self.requests.call(work.rollouts_of(members), work.state)

    def _check_shape(self, results: list[Value]) -> None:
        """Raise InputError if the reward has never worked, and every result has the wrong shape."""
        malformed = [result for result in results if isinstance(result, Failure) and result.kind == "malformed"]
        if malformed and not self.proven and len(malformed) == len(results):
            advice = malformed[0].advice or _ADVICE["malformed"]
            raise InputError(f"The reward {self.reward.title} {malformed[0].what}. {advice}")

    async def _report(self, work: _Scoring, members: list[int], failure: Failure, retry: str = "") -> None:
        """Record a failure as an incident. `retry` says what is done next; without it, the episode has failed."""
        incident = self._incident(work, members, failure)
        every_time = failure.kind == "frozen" or "SIGKILL" in failure.what
        if retry:
            incident = replace(incident, kind=f"{incident.kind}-retried", action=retry)
            await self._reporter.incident(incident, every_time=every_time)
        else:
            incident = replace(incident, action=f"That episode {self._consequence}.")
            await self._reporter.episode_failed(incident, every_time=every_time)

    async def _give_up(self, work: _Scoring, members: list[int], failure: Failure) -> Exception:
        action = f"Gave up, because {work.cohort.timeouts} single samples timed out with no success between them."
        incident = self._incident(work, members, failure)
        return await self._reporter.giving_up(replace(incident, kind="gave-up-rewards", action=action))

    def _incident(self, work: _Scoring, members: list[int], failure: Failure) -> Incident:
        name = self.reward.title
        rollouts = work.rollouts_of(members)
        first = rollouts[0].task
        texts = [rollout.text for rollout in rollouts[:16]]
        inputs = {"prompt": first.prompt, "columns": first.columns, "completions": texts}
        completions = "a reply" if len(rollouts) == 1 else f"{len(rollouts)} replies"
        process = f" (pid {failure.pid})" if failure.pid else ""
        what = shorten(failure.what, 300)
        steps_done = work.state.global_step
        call = FailedCall(
            reward=name,
            rollouts=rollouts,
            state=asdict(work.state),
            settings=self._config.model_dump(),
            search_path=self._pool.search_path,
        )
        return RewardIncident(
            call=None if self.requests.names("environments") else call,  # which could not be made again
            kind=f"reward-{name}-{failure.kind}",
            summary=f"The reward {name}{process} {what}, on {completions} to row {first.row} {work.when}.",
            action="",
            advice=failure.advice or _ADVICE.get(failure.kind, _CRASH_ADVICE),
            evidence={**failure.evidence, "Input": json.dumps(inputs, indent=1, ensure_ascii=False, default=str)},
            step=steps_done if work.state.evaluating else steps_done + 1,
        )


def _one_call_per_sample(calls: list[list[int]]) -> list[list[int]]:
    """Return a call for each sample. The batches take turns, so that one bad prompt cannot look like an outage."""
    by_position = sorted((position, member) for members in calls for position, member in enumerate(members))
    return [[member] for _, member in by_position]
