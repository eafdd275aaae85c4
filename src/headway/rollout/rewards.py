"""One reward, made dependable: retry a lost call, find the guilty sample, and never turn a failure into a score."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headway.core.config import Config
from headway.core.errors import InputError, did_you_mean
from headway.core.events import Incident
from headway.core.sealed import Sealed
from headway.core.tables import Reward
from headway.core.text import shorten
from headway.core.types import Message, Reply, Task, as_messages
from headway.rollout import builtins
from headway.rollout.calls import STANDARD_ARGUMENTS, Failure, RewardCall, Scores, Signature, TrainerState, Value
from headway.rollout.pool import Pool, Result
from headway.runtime.reporter import Reporter

_HOPELESS = 8  # single samples that time out, with no success at all, before the search for the guilty one is dropped
_ADVICE = {
    "overdue": "The stack shows where it stood. Bound that work, or raise deadlines.reward if it is only slow.",
    "memory": "Bound what it allocates, or raise user_code.memory_gb.",
    "raised": "Handle this input in the function. Return None for a reply to which the reward does not apply.",
    "malformed": "Return a list with, for each completion, a number, None, or a list of one number a token.",
    "not-finite": "Return a finite number, also for an empty reply, or None where the reward does not apply.",
}
_TELLTALES = {
    **dict.fromkeys(
        ("solution_str", "ground_truth", "data_source"),
        'verl or TinyZero. Set its dialect to "verl" (it gets the reply) or "tinyzero" (it gets the prompt too)',
    ),
    **dict.fromkeys(("samples", "outputs"), 'trlX. Set its dialect to "trlx", or for a metric_fn to "trlx-metrics"'),
}
_OTHERWISE = "If the signal did not come from outside, the last output shows where the function crashed or exited."


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Attempt:
    """One reply to be scored."""

    group: int
    task: Task
    reply: Reply
    text: str
    history: list[Message] | None = None  # these four are for an episode with turns
    own_reward: float | None = None
    environment: Sealed | None = None
    lost: Failure | None = None

    @property
    def messages(self) -> list[Message]:
        return [{"role": "assistant", "content": self.text}] if self.reply.messages is None else self.reply.messages

    @property
    def conversation(self) -> list[Message]:
        return self.history or as_messages(self.task.prompt) + self.messages


@dataclass(slots=True)
class Verdicts:
    """One reward's results, by the attempt's index."""

    values: dict[int, Value] = field(default_factory=dict)
    extras: defaultdict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    metrics: list[tuple[str, float]] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)

    def take(self, members: list[int], scores: Scores) -> None:
        self.values |= zip(members, scores.values, strict=True)
        self.metrics += scores.metrics
        for column, values in scores.extras.items():
            for member, value in zip(members, values, strict=True):
                self.extras[member][column] = value


class RewardRunner:
    def __init__(self, reward: Reward, pool: Pool, signature: Signature, config: Config, reporter: Reporter) -> None:
        self.reward, self._pool, self._signature, self._reporter = reward, pool, signature, reporter
        self._seconds = None if reward.model else config.deadlines.reward  # a reward model reports progress instead
        score = config.recovery.failed_score
        self._consequence = "was left out" if score is None else f"was given recovery.failed_score ({score})"
        self.proven = False  # whether this code has ever given a result of the right shape
        self._environments = bool(config.factories)

    @property
    def wants_environments(self) -> bool:
        return self._environments and "environments" in (self._signature.accepted or ["environments"])

    def check(self, columns: Collection[str], data: str) -> None:
        """Refuse a function that the data cannot satisfy."""
        reward, signature = self.reward, self._signature
        if reward.use and reward.use.spec.isidentifier():
            builtins.check(reward.use.spec, reward.args, columns, data)
        offered = [*STANDARD_ARGUMENTS, *(column for column in columns if column != "prompt"), *reward.args]
        offered += ["environments"] * self._environments
        if reward.dialect in ("verl", "tinyzero") and "reward_model" not in columns:
            raise InputError(
                f"The reward {reward.title} reads reward_model.ground_truth, and {data} has no such column."
            )
        for name in signature.required:
            if name not in offered and name in _TELLTALES:
                raise InputError(f"The reward {reward.title} is written for {_TELLTALES[name]}.")
            if name not in offered:
                raise InputError(
                    f'The reward {reward.title} needs an argument "{name}", which is not a column of {data}.'
                    f"{did_you_mean(name, offered)} It is called by keyword with: {', '.join(offered)}."
                )
        for name in reward.args:
            if signature.accepted is not None and name not in signature.accepted:
                raise InputError(
                    f'The reward {reward.title} takes no "{name}".{did_you_mean(name, signature.accepted)}'
                )

    async def score(self, attempts: Sequence[Attempt], state: TrainerState, when: str) -> Verdicts:
        """Give every attempt a value or a Failure."""
        verdicts, batches = Verdicts(), defaultdict[int, list[int]](list)
        for index, attempt in enumerate(attempts):
            batches[{"sample": index, "group": attempt.group, "step": 0}[self.reward.batch]].append(index)
        timeouts: list[Failure] = []

        def hopeless(result: Result) -> bool:
            if isinstance(result, Scores):
                timeouts[:] = []
                succeeded.append(True)
            elif result.kind == "overdue":
                timeouts.append(result)
            return len(timeouts) >= _HOPELESS and not succeeded and len({a.group for a in attempts}) > 1

        async def run(calls: list[list[int]]) -> list[tuple[list[int], Failure]]:
            singles = all(len(members) == 1 for members in calls)
            requests = [self._request([attempts[n] for n in members], state) for members in calls]
            what, enough = f"the reward {self.reward.title}", hopeless if singles else lambda _: False
            results = await self._pool.map(requests, what=what, seconds=self._seconds, enough=enough)
            failed = []
            for members, result in zip(calls, results, strict=True):
                if isinstance(result, Scores):
                    verdicts.take(members, result)
                    succeeded.append(True)
                elif result is not None:
                    failed.append((members, result))
            if None in results:
                raise await self._give_up(failed[0][1], [attempts[n] for n in failed[0][0]], when)
            return failed

        succeeded: list[bool] = []
        failed = await run(list(batches.values()))
        self._check_shape([*verdicts.values.values(), *(failure for _, failure in failed)])
        for members, failure in failed:
            await self._report(failure, [attempts[n] for n in members], when, final=False)
        await self._pool.retire({failure.pid for _, failure in failed})
        failed = await run([members for members, _ in failed])

        if self.reward.split:
            suspects = [members for members, _ in failed if len(members) > 1]
            # Take the batches in turn, so that one bad prompt cannot make the whole reward look hopeless.
            singles = sorted((place, member) for members in suspects for place, member in enumerate(members))
            failed = [entry for entry in failed if len(entry[0]) == 1] + await run([[member] for _, member in singles])
            # A score may depend on the rest of the batch, so the innocent are scored together if they can be.
            innocent = [[n for n in members if n in verdicts.values] for members in suspects]
            await run([rest for rest, members in zip(innocent, suspects, strict=True) if 1 < len(rest) < len(members)])
        for members, failure in failed:
            verdicts.values |= dict.fromkeys(members, failure)
        for index, value in sorted(verdicts.values.items()):
            if isinstance(value, Failure):
                await self._report(value, [attempts[index]], when, final=True)
        return verdicts

    def _request(self, attempts: list[Attempt], state: TrainerState) -> RewardCall:
        accepted = self._signature.accepted
        names = [name for name in attempts[0].task.columns if accepted is None or name in accepted]
        columns = {name: [attempt.task.columns[name] for attempt in attempts] for name in names}
        if self.wants_environments:
            columns["environments"] = [attempt.environment for attempt in attempts]
        return RewardCall(
            name=self.reward.title,
            prompts=[attempt.task.prompt for attempt in attempts],
            completions=[a.text if isinstance(a.task.prompt, str) and not a.history else a.messages for a in attempts],
            completion_ids=[attempt.reply.ids for attempt in attempts],
            prompt_ids=[attempt.task.prompt_ids for attempt in attempts],
            finishes=[attempt.reply.finish for attempt in attempts],
            columns=columns,
            args=self.reward.args,
            state=state,
        )

    def _check_shape(self, results: list[Value]) -> None:
        malformed = [result for result in results if isinstance(result, Failure) and result.kind == "malformed"]
        if malformed and not self.proven and len(malformed) == len(results):
            raise InputError(f"The reward {self.reward.title} {malformed[0].what}. {_ADVICE['malformed']}")
        self.proven |= not all(isinstance(result, Failure) for result in results)

    async def _report(self, failure: Failure, attempts: list[Attempt], when: str, *, final: bool) -> None:
        incident = self._incident(failure, attempts, when)
        every_time = failure.kind == "frozen" or "SIGKILL" in failure.what
        if final:
            await self._reporter.loss(
                replace(incident, action=f"That episode {self._consequence}."), every_time=every_time
            )
        else:
            incident = replace(incident, kind=f"{incident.kind}-retried", action="Trying again in a fresh process.")
            await self._reporter.incident(incident, every_time=every_time)

    async def _give_up(self, failure: Failure, attempts: list[Attempt], when: str) -> Exception:
        action = f"Gave up, because no call of it succeeded and {_HOPELESS} single samples timed out."
        incident = self._incident(failure, attempts, when)
        return await self._reporter.giving_up(replace(incident, kind="gave-up-rewards", action=action))

    def _incident(self, failure: Failure, attempts: list[Attempt], when: str) -> Incident:
        first, name = attempts[0].task, self.reward.title
        inputs = {"prompt": first.prompt, "columns": first.columns, "completions": [a.text for a in attempts[:16]]}
        replies = "a reply" if len(attempts) == 1 else f"{len(attempts)} replies"
        process = f" (pid {failure.pid})" if failure.pid else ""
        return Incident(
            kind=f"reward-{name}-{failure.kind}",
            summary=f"The reward {name}{process} {shorten(failure.what, 300)}, on {replies} to row {first.row} {when}.",
            action="",
            advice=_ADVICE.get(failure.kind, _OTHERWISE),
            evidence={**failure.evidence, "Input": json.dumps(inputs, indent=1, ensure_ascii=False, default=str)},
        )
